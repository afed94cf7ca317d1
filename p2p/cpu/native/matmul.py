"""`x @ weight.T + bias` for AVX-512 and AVX2, on weights packed into panels of 64 outputs.

Memory is read in 32-bit words: one float32, or two neighbouring bfloat16. A panel is laid out
as [word, output], so the weights stream from memory once, in order. Every output is one sum
in one order, whatever the number of rows or threads.

AVX2 cannot multiply pairs, so there a panel is [input, output] in the same space, and the tiles
widen the weights in registers and take their factors from a float32 copy of `x`.
"""

from typing import Any

import numpy as np

from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.simd import (
    IS_AVX2,
    LANES,
    allocate,
    load,
    moved,
    pointer,
    prefetch,
    release,
    store,
)
from p2p.cpu.native.threads import on_threads
from p2p.cpu.native.tiles import TALLEST, WIDTH, add_products, per_word

PANEL = WIDTH
_MAX_ROWS = 260  # for one pass over the weights
_LEAD = 2048  # words by which fetching runs ahead of the next slice
# Words in a slice of a panel. Few rows wait for memory, and thin slices keep it evenly busy.
# A thick one fits the first-level cache.
_FEW_ROWS, _THIN, _THICK = 20, 32, 96 if IS_AVX2 else 144
_FLOAT = np.empty(0, np.float32)


@helper
def _copy_slices(x: Any, copy: Any, rows: int, inputs: int) -> None:
    """Lays the rows out as [slice, row, input], the order in which the tiles read them."""
    span = (_THIN if rows <= _FEW_ROWS else _THICK) * per_word(x)
    for row in range(rows):
        for k in range(0, inputs, span):
            for c in range(0, min(span, inputs - k), LANES):
                value = load(x, row * inputs + k + c, inputs - k - c)
                store(copy, k * rows + row * span + c, LANES, value)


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
    inputs: int,
) -> None:
    x, weight = pointer(x_at, like), pointer(weight_at, like)
    bias, out = pointer(bias_at, like), pointer(out_at, like)
    room = allocate(4 * (1 + min(rows, _MAX_ROWS)) * PANEL)
    start, sums = pointer(room, _FLOAT), pointer(room + 4 * PANEL, _FLOAT)
    each = per_word(x)
    panels, words, line = -(-outputs // PANEL), inputs // each, LANES * each
    passes, thickness = -(-rows // _MAX_ROWS), _THIN if rows <= _FEW_ROWS else _THICK
    for turn in range(passes):
        top, bottom = rows * turn // passes, rows * (turn + 1) // passes
        tiles = -(-(bottom - top) // TALLEST)
        low, taller = divmod(bottom - top, tiles)
        # The tiles share the work of fetching the next slice, so memory is never idle.
        share = -(-PANEL // tiles)
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            first = panel * PANEL
            count = outputs - first
            for c in range(0, PANEL, LANES):
                store(start, c, LANES, load(bias, first + c, count - c if bias_at else 0))
            for k in range(0, words, thickness):
                depth, row = min(thickness, words - k), top
                piece = moved(weight, (panel * words + k) * PANEL * each)
                right = piece, PANEL * each, line, 2 * line, 3 * line
                for tile in range(tiles):
                    height, own = low + (tile < taller), moved(sums, (row - top) * PANEL)
                    left = moved(x, row * inputs + k * each), inputs
                    ends = own if k else start, PANEL * (k > 0), own, PANEL
                    ahead = moved(piece, (_LEAD + thickness * PANEL + tile * share * depth) * each)
                    if IS_AVX2:
                        span = thickness * each
                        copied = moved(pointer(x_at, _FLOAT), k * each * rows + row * span), span
                        singles = piece, PANEL, LANES, 2 * LANES, 3 * LANES
                        add_products(height, depth * each, copied, singles, ends, (ahead, share))
                    else:
                        add_products(height, depth, left, right, ends, (ahead, share * each))
                    for i in range(height if k + depth == words else 0):
                        to = (row + i) * outputs + first
                        for c in range(0, PANEL, LANES):
                            # A row's next outputs lie where no hardware prefetcher would look.
                            prefetch(out, to + PANEL + c)
                            store(out, to + c, count - c, load(own, i * PANEL + c, LANES))
                    row += height
    release(room)


@kernel
def multiply(
    threads: int,
    like: np.ndarray,
    x_at: int,
    weight_at: int,
    bias_at: int,
    out_at: int,
    rows: int,
    outputs: int,
    inputs: int,
) -> None:
    """A `bias_at` of 0 means no bias."""
    if IS_AVX2:
        passes, padded = -(-rows // _MAX_ROWS), inputs - inputs % LANES + 2 * _THICK
        copy_at = allocate(4 * min(rows, _MAX_ROWS) * padded)
        for turn in range(passes):
            top = rows * turn // passes
            count, to = rows * (turn + 1) // passes - top, out_at + top * outputs * like.itemsize
            x = moved(pointer(x_at, like), top * inputs)
            _copy_slices(x, pointer(copy_at, _FLOAT), count, inputs)
            work = like, copy_at, weight_at, bias_at, to, count, outputs, inputs
            on_threads(_multiply_part, threads, work)
        release(copy_at)
    else:
        work = like, x_at, weight_at, bias_at, out_at, rows, outputs, inputs
        on_threads(_multiply_part, threads, work)
