"""A vLLM model loader that reads one stage's tensors and no others, wherever they lie."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator

from p2p.engine.compat import experts
from p2p.shards.locate import StageWeights

LOAD_FORMAT = "p2p_stage"


def is_plain_folder(weights: StageWeights) -> bool:
    """Whether vLLM's own loader would find these tensors."""
    return all(
        file.parent == weights.folder and stored == name
        for name, (file, stored) in weights.tensors.items()
    )


def register(weights: StageWeights) -> str:
    """Returns the `load_format` that loads these weights in this process."""

    class StageLoader(DefaultModelLoader):
        def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            build = partial(super().create_model, vllm_config, model_config, prefix)
            return experts.build_stage(vllm_config, build)

        def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
            self.counter_before_loading_weights = time.perf_counter()
            return _read(weights, self.load_config)

    register_model_loader(LOAD_FORMAT)(StageLoader)
    return LOAD_FORMAT


def _read(weights: StageWeights, config: LoadConfig) -> Iterator[tuple[str, torch.Tensor]]:
    """Through vLLM's reader, which reads ahead on NFS and Lustre. It maps a tensor when it yields
    it, so one that is dropped here was never read."""
    names = {stored: name for name, (_, stored) in weights.tensors.items()}
    for stored, tensor in safetensors_weights_iterator(
        sorted({str(file) for file, _ in weights.tensors.values()}),
        use_tqdm_on_load=False,
        safetensors_load_strategy=config.safetensors_load_strategy,
    ):
        if stored in names:
            yield names[stored], tensor
        elif config.safetensors_load_strategy == "torchao":
            yield stored, tensor  # joined from several stored tensors, under a name of its own
