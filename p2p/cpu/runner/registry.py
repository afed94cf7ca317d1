"""Decorators that say which of vLLM's functions or kernels a function stands in for.

A replacement returns NotImplemented for arguments that it leaves to the interpreter.
"""

import copy
import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from p2p import patching

Function = Callable[..., Any]

REPLACEMENTS: dict[str, Any] = {}
originals: dict[str, Any] = {}  # vLLM's own, by "module:name"


def swap(replacements: Mapping[str, Any]) -> None:
    """Replaces each "module:name". Safe to repeat."""
    for name in replacements.keys() - originals.keys():
        theirs, ours = pkgutil.resolve_name(name), replacements[name]
        if isinstance(ours, _Launcher):
            originals[name], theirs.run = copy.copy(theirs), ours.run
        else:
            originals[name] = patching.copy_of(theirs)
            patching.replace(theirs, ours)


def replaces(name: str) -> Callable[[Function], Function]:
    """For a Python function that launches kernels. `name` is "module:function"."""
    name = _in_full(name)

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return originals[name](*args, **kwargs) if result is NotImplemented else result

        REPLACEMENTS[name] = replacement
        return function

    return register


def replaces_kernel(name: str) -> Callable[[Function], Function]:
    """For a kernel that a method launches. The replacement takes the grid first."""

    def register(function: Function) -> Function:
        REPLACEMENTS[_in_full(name)] = _Launcher(_in_full(name), function)
        return function

    return register


def on_arrays(function: Function) -> Function:
    """Hands tensors to `function` as NumPy views: small updates cost a tenth as much there."""

    @functools.wraps(function)
    def converted(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_as_array, args), **{k: _as_array(v) for k, v in kwargs.items()})

    return converted


def spread(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each element's run, and its place in that run."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]


class _Launcher:
    def __init__(self, name: str, function: Function) -> None:
        self._name, self._function = name, function

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        """What Triton's `kernel[grid](...)` calls."""
        if self._function(grid, *args, **kwargs) is NotImplemented:
            originals[self._name][grid](*args, **kwargs)


def _as_array(value: Any) -> Any:
    return value.numpy() if isinstance(value, torch.Tensor) else value


def _in_full(name: str) -> str:
    return name if name.startswith("vllm.") else f"vllm.v1.worker.gpu.{name}"
