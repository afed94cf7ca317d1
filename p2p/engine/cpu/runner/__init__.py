"""Replacements for the model runner's Triton kernels, which a CPU could only interpret."""

from p2p.engine.cpu.patching import swap
from p2p.engine.cpu.runner import (  # noqa: F401
    blocks,
    drafting,
    hybrid,
    inputs,
    logits,
    lookup,
    sampling,
    speculation,
)
from p2p.engine.cpu.runner.registry import REPLACEMENTS


def install() -> None:
    swap(REPLACEMENTS)
