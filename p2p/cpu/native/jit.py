"""Compiles kernels on first use and keeps them on disk."""

import contextlib
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.registry import cpu_target

from p2p.locks import Lock

# numba has no 16-bit floats, so a kernel learns its element type from one of these stand-ins.
LIKE: dict[torch.dtype, np.ndarray] = {
    torch.float32: np.empty(0, np.float32),
    torch.bfloat16: np.empty(0, np.uint16),
    torch.float16: np.empty(0, np.int16),
}

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()


def helper(function: Callable[..., Any]) -> Any:
    """Marks a function that only kernels call. It makes no array, and counts no references."""
    return numba.njit(function, no_cpython_wrapper=True, forceinline=True, _nrt=False, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """Marks a function that Python calls. It runs without the GIL."""
    try:
        dispatcher = numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # no folder is writable
        return numba.njit(function, **_OPTIONS)
    # numba would watch the kernel's own file alone, and miss a change to a helper.
    dispatcher._cache._cache_file._source_stamp = _SOURCES
    lock_path = Path(dispatcher.stats.cache_path) / f"{function.__name__}.lock"
    compile_or_load = dispatcher.compile

    # Two processes that save different signatures at once can pick the same file name.
    def compile_in_turn(signature: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a full disk, where nothing is saved either
                stack.enter_context(Lock(lock_path, wait_s=math.inf))
            return compile_or_load(signature)

    dispatcher.compile = compile_in_turn
    return dispatcher


def has_feature(name: str) -> bool:
    """Whether kernels are compiled for a processor with this LLVM feature."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
