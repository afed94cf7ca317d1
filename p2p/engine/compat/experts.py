"""Builds a stage that holds only the dense layers of a mixture of experts.

Many of vLLM's models end their constructor by reading the number of experts from one of their own
layers, and fail if none has any. Only the balancing of experts between devices uses that number.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.models.utils import PPMissingLayer, make_layers

from p2p import patching


def build_stage(config: VllmConfig, build: Callable[[], nn.Module]) -> nn.Module:
    """If `build` fails with no experts in the stage, tries again with a borrowed layer."""
    built = config.compilation_config
    before = dict(built.static_forward_context)
    try:
        return build()
    except (RuntimeError, AssertionError) as error:
        is_dense_stage = config.model_config.is_moe and not built.static_all_moe_layers
        if not is_dense_stage or isinstance(error, torch.OutOfMemoryError):
            raise
    for name in built.static_forward_context.keys() - before.keys():
        del built.static_forward_context[name]
    gc.collect()

    with _borrowing_experts(built):
        model = build()
    for module in model.modules():
        if hasattr(module, "moe_layers"):
            vars(module).update(moe_layers=[], moe_mlp_layers=[], num_moe_layers=0)
    return model


@contextmanager
def _borrowing_experts(built: Any) -> Iterator[None]:
    """Meanwhile a stack of layers also has the first one with experts, which takes no memory."""
    stock = patching.copy_of(make_layers)

    def with_experts(count: int, layer_fn: Any, prefix: str) -> tuple[int, int, nn.ModuleList]:
        start, end, layers = stock(count, layer_fn, prefix)
        for number in (*range(end, count), *range(start)):
            # A layer enters itself in these, and shares its table of rotations with later ones.
            experts: list[str] = []
            with (
                patch.dict(built.static_forward_context),
                patch.object(built, "static_all_moe_layers", experts),
                patch.dict(rotary_embedding._ROPE_DICT),
                torch.device("meta"),
            ):
                layer = layer_fn(prefix=f"{prefix}.{number}")
            if experts:
                layers[number] = layer
                undo.callback(layers.__setitem__, number, PPMissingLayer())
                break
        return start, end, layers

    with ExitStack() as undo:
        patching.replace(make_layers, with_experts)
        undo.callback(patching.replace, make_layers, stock)
        yield
