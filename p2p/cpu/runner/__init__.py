"""Replacements for the model runner's Triton kernels, which a CPU could only interpret."""

from p2p.cpu.runner import (
    blocks,  # noqa: F401
    drafting,  # noqa: F401
    hybrid,  # noqa: F401
    inputs,  # noqa: F401
    logits,  # noqa: F401
    lookup,  # noqa: F401
    sampling,  # noqa: F401
    speculation,  # noqa: F401
)
from p2p.cpu.runner.registry import REPLACEMENTS, swap


def install() -> None:
    swap(REPLACEMENTS)
