"""`x @ weight.T + bias` for AVX-512, on weights packed into panels of 64 outputs.

Memory is read in 32-bit words: one float32, or two neighbouring bfloat16. A panel is laid out
as [word, output], so the weights stream from memory once, in order. Every output is one sum
in one order, whatever the number of rows or threads.
"""

from typing import Any

import numpy as np

from p2p.engine.cpu.native.jit import helper, kernel
from p2p.engine.cpu.native.simd import LANES, dot, load, pointer, prefetch, splat, store
from p2p.engine.cpu.native.threads import on_threads

PANEL = 4 * LANES
_ROWS = 4
_WORDS = np.empty(0, np.float32)


@helper
def _four(memory: Any, at: int, count: int) -> Any:
    return (
        load(memory, at, count),
        load(memory, at + LANES, count - LANES),
        load(memory, at + 2 * LANES, count - 2 * LANES),
        load(memory, at + 3 * LANES, count - 3 * LANES),
    )


@helper
def _add_products(like: Any, word: Any, weights: Any, sums: Any) -> Any:
    x = splat(word)
    return (
        dot(like, x, weights[0], sums[0]),
        dot(like, x, weights[1], sums[1]),
        dot(like, x, weights[2], sums[2]),
        dot(like, x, weights[3], sums[3]),
    )


@helper
def _store_four(memory: Any, at: int, count: int, sums: Any) -> None:
    store(memory, at, count, sums[0])
    store(memory, at + LANES, count - LANES, sums[1])
    store(memory, at + 2 * LANES, count - 2 * LANES, sums[2])
    store(memory, at + 3 * LANES, count - 3 * LANES, sums[3])


@helper
def _multiply_part(
    part: int,
    parts: int,
    like: np.ndarray,
    x_at: int,
    weight_at: int,
    bias_at: int,
    out_at: int,
    rows: int,
    outputs: int,
    words: int,
) -> None:
    x, weight = pointer(x_at, _WORDS), pointer(weight_at, _WORDS)
    bias, out = pointer(bias_at, like), pointer(out_at, like)
    panels, tiles = -(-outputs // PANEL), -(-rows // _ROWS)
    # The tiles of one panel share the work of fetching the next, so memory is never idle.
    share = -(-PANEL // max(tiles, 1))
    lead = PANEL * words if tiles > 1 else 1024
    for panel in range(panels * part // parts, panels * (part + 1) // parts):
        first, base = panel * PANEL, panel * PANEL * words
        count = outputs - first
        if bias_at:
            start = _four(bias, first, count)
        else:
            start = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
        for tile in range(tiles):
            # A short last tile repeats its last row.
            r0 = tile * _ROWS
            r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
            a = b = c = d = start
            ahead = base + lead + tile * share * words
            for k in range(words):
                prefetch(weight, ahead + k * share)
                if share > LANES:
                    prefetch(weight, ahead + k * share + LANES)
                    if share > 2 * LANES:
                        prefetch(weight, ahead + k * share + 2 * LANES)
                        prefetch(weight, ahead + k * share + 3 * LANES)
                weights = _four(weight, base + k * PANEL, PANEL)
                a = _add_products(like, x[r0 * words + k], weights, a)
                b = _add_products(like, x[r1 * words + k], weights, b)
                c = _add_products(like, x[r2 * words + k], weights, c)
                d = _add_products(like, x[r3 * words + k], weights, d)
            sums = a, b, c, d
            for i in range(min(_ROWS, rows - r0)):
                _store_four(out, (r0 + i) * outputs + first, count, sums[i])


@kernel
def multiply(threads: int, *args: Any) -> None:
    """Runs `_multiply_part` on every thread. A `bias_at` of 0 means no bias."""
    on_threads(_multiply_part, threads, args)
