"""Stands in for the compiled operators that vLLM's layers look up while they are built."""

import torch

_NAMES = (
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
)


def define() -> None:
    for name in _NAMES:
        setattr(torch.ops._C, name, None)
