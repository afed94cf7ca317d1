"""How a CPU worker gets its memory from the operating system."""

import contextlib
import ctypes
import mmap

import torch

_ARENA_BYTES = 64 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def untouched_zeros(size: int, device: torch.device | None = None) -> torch.Tensor:
    """Zeroed bytes, on huge pages, that take up memory only where they are written."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.int8)


class Arena:
    """Hands out bytes back to back, so that reading on finds the next weight."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int8)

    def take(self, size: int) -> torch.Tensor:
        if size > len(self._free):
            self._free = untouched_zeros(max(size, _ARENA_BYTES))
        taken, self._free = self._free[:size], self._free[size:]
        return taken


def settle_heap() -> None:
    """Gives back what loading left over, and from now on keeps freed activations for reuse.

    By default glibc unmaps each large tensor, and every step pays to fault its pages in again.
    """
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    libc.mallopt(_M_TOP_PAD, 64 << 20)
