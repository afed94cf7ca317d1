"""A vLLM model loader that reads one stage's tensors and no others, wherever they lie."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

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
        def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
            return _read(weights)

    register_model_loader(LOAD_FORMAT)(StageLoader)
    return LOAD_FORMAT


def _read(weights: StageWeights) -> Iterator[tuple[str, torch.Tensor]]:
    by_file: dict[Path, list[tuple[str, str]]] = defaultdict(list)
    for name, (file, stored) in sorted(weights.tensors.items()):
        by_file[file].append((name, stored))
    for file, names in by_file.items():
        with safe_open(file, framework="pt") as opened:
            for name, stored in names:
                yield name, opened.get_tensor(stored)
