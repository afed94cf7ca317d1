"""Adds to each row of a product what its own LoRA adapter makes of its input."""

import numpy as np

from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.simd import (
    LANES,
    allocate,
    fma,
    load,
    moved,
    pointer,
    release,
    splat,
    store,
    total,
)
from p2p.cpu.native.threads import on_threads

_FLOAT = np.empty(0, np.float32)


@helper
def _adapt_part(
    part: int,
    parts: int,
    like: np.ndarray,
    slots: np.ndarray,
    addresses: tuple[int, int, int, int],
    sizes: tuple[int, int, int, int, int],
) -> None:
    (x_at, down_at, up_at, out_at), (inputs, rank, outputs, x_stride, out_stride) = addresses, sizes
    room = allocate(64 * -(-rank // LANES))
    narrow = pointer(room, _FLOAT)
    for row in range(len(slots) * part // parts, len(slots) * (part + 1) // parts):
        if slots[row] < 0:
            continue
        x, out = moved(pointer(x_at, like), row * x_stride), pointer(out_at, like)
        down = moved(pointer(down_at, like), slots[row] * rank * inputs)
        up = moved(pointer(up_at, like), slots[row] * rank * outputs)
        # Two sums at a time, as each product waits for the last.
        for r in range(0, rank, 2):
            other, first, second = min(r + 1, rank - 1), splat(0.0), splat(0.0)
            for c in range(0, inputs, LANES):
                value = load(x, c, inputs - c)
                first = fma(load(down, r * inputs + c, inputs - c), value, first)
                second = fma(load(down, other * inputs + c, inputs - c), value, second)
            narrow[r], narrow[other] = total(first), total(second)
        for c in range(0, outputs, LANES):
            added = load(out, row * out_stride + c, outputs - c)
            for r in range(rank):
                added = fma(load(up, r * outputs + c, outputs - c), narrow[r], added)
            store(out, row * out_stride + c, outputs - c, added)
    release(room)


@kernel
def adapt(
    threads: int,
    like: np.ndarray,
    slots: np.ndarray,
    addresses: tuple[int, int, int, int],
    sizes: tuple[int, int, int, int, int],
) -> None:
    """A negative slot is no adapter.

    addresses: of the input, [slot, rank, input], [slot, rank, output], and the output.
    sizes: inputs, the rank, outputs, and the distances between rows of the input and the output.
    """
    on_threads(_adapt_part, threads, (like, slots, addresses, sizes))
