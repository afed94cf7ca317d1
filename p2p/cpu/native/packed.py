"""`x @ weight.T + bias` for weights of 4 or 8 bits, which are unpacked a slice at a time.

A panel of 64 outputs is a run of *slices*, each for `span` inputs that share their scales. A slice
is a scale for each output, and then its codes as [word, output]. Even inputs fill the low half of
a word, and odd ones the high half. A scale is a bfloat16 or a float32, whose last byte may give way
to the zero point. Every output is one sum in one order, whatever the number of rows or threads.

AVX2 multiplies 16-bit whole numbers twice as fast as floats. So where the codes are whole and `x`
has only 16 bits anyway, each slice of a row is rounded to 32,767 steps on either side of zero.
"""

from typing import Any

import numpy as np

from p2p.cpu.native.codes import (
    add_pairs,
    as_number,
    as_small_float,
    down,
    masked,
    store_low_halves,
)
from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.matmul import PANEL
from p2p.cpu.native.simd import (
    IS_AVX2,
    LANES,
    allocate,
    fma,
    largest,
    load,
    maximum,
    moved,
    pointer,
    prefetch,
    release,
    splat,
    store,
    total,
)
from p2p.cpu.native.threads import on_threads
from p2p.cpu.native.tiles import TALLEST, add_products

MAX_SPAN = 128
OWN_ZEROS = -1
# Bits of a code, bits of its mantissa (0 for a whole number), the span, the bytes of a scale, and
# the code for zero (or OWN_ZEROS).
Code = tuple[int, int, int, int, int]

_MAX_ROWS = 192  # for one pass over the weights
_DEPTH = 64  # inputs whose weights fit the first-level cache as floats
_LEAD = 1024  # words by which fetching runs ahead
_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest whole number in its lowest bits
_FLOAT, _BFLOAT, _PAIRS = np.empty(0, np.float32), np.empty(0, np.uint16), np.empty(0, np.int32)
_ZEROS = np.zeros(PANEL, np.float32)


@helper
def _is_whole(like: np.ndarray, code: Code) -> bool:
    return IS_AVX2 and like.itemsize == 2 and code[1] == 0


@helper
def _copy_rows(x: Any, copy_at: int, rows: int, inputs: int, span: int, is_whole: bool) -> None:
    """As [slice, row, input]. Whole numbers take half of that, and their step and sum follow."""
    for row in range(rows):
        for k in range(0, inputs, span):
            to, at, left = copy_at + 4 * (k * rows + row * span), row * inputs + k, inputs - k
            copy, top, poison, steps = pointer(to, _FLOAT), splat(1e-30), splat(0.0), splat(0.0)
            for c in range(0, span, LANES):
                value = load(x, at + c, left - c)
                top, poison = maximum(top, maximum(value, 0.0 - value)), fma(value, 0.0, poison)
                store(copy, c, LANES, value)
            if is_whole:
                step = largest(top) / np.float32(32767)
                for c in range(0, span, LANES):
                    rounded = fma(load(x, at + c, left - c), np.float32(1) / step, _ROUNDER)
                    store_low_halves(to + 2 * c, rounded)
                    steps = steps + (rounded - _ROUNDER)
                copy[span // 2], copy[span // 2 + 1] = step + total(poison), total(steps)


@helper
def _read_scales(at: int, code: Code, scales: Any) -> None:
    """Writes a slice's 64 scales, and then its zero points."""
    for c in range(0, PANEL, LANES):
        zero = splat(np.float32(code[4]))
        if code[3] == 2:
            scale = load(pointer(at, _BFLOAT), c, LANES)
        else:
            scale = load(pointer(at, _FLOAT), c, LANES)
            if code[4] == OWN_ZEROS:
                scale, zero = masked(scale, -256), as_number(masked(scale, 255))
        store(scales, c, LANES, scale)
        store(scales, PANEL + c, LANES, zero)


@helper
def _to_pairs(codes: Any, depth: int, bits: int, weights: Any) -> None:
    each = 16 // bits
    for word in range(depth * bits // 32):
        for c in range(0, PANEL, LANES):
            prefetch(codes, word * PANEL + c + _LEAD)
            words = load(codes, word * PANEL + c, LANES)
            for i in range(each):
                pair = masked(down(words, i * bits), ((1 << bits) - 1) * 0x10001)
                store(weights, (word * each + i) * PANEL + c, LANES, pair)


@helper
def _dot_one_row(codes: Any, depth: int, bits: int, x: Any, dots: Any) -> None:
    """As a tile would, but a lone row does not repay writing the unpacked weights down."""
    each, mask = 16 // bits, ((1 << bits) - 1) * 0x10001
    for c in range(0, PANEL, 2 * LANES):
        first, second = splat(0.0), splat(0.0)
        for word in range(depth * bits // 32):
            at = word * PANEL + c
            prefetch(codes, at + _LEAD)
            prefetch(codes, at + LANES + _LEAD)
            left, right = load(codes, at, LANES), load(codes, at + LANES, LANES)
            for i in range(each):
                first = add_pairs(first, masked(down(left, i * bits), mask), x[word * each + i])
                second = add_pairs(second, masked(down(right, i * bits), mask), x[word * each + i])
        store(dots, c, LANES, first)
        store(dots, c + LANES, LANES, second)


@helper
def _to_floats(codes: Any, depth: int, bits: int, mantissa: int, scales: Any, weights: Any) -> None:
    each = 32 // bits
    for c in range(0, PANEL, LANES):
        scale, zero = load(scales, c, LANES), load(scales, PANEL + c, LANES)
        for word in range(depth // each):
            prefetch(codes, word * PANEL + c + _LEAD)
            words = load(codes, word * PANEL + c, LANES)
            for i in range(each):
                shift = i // 2 * bits + i % 2 * 16
                if mantissa:
                    value = as_small_float(words, shift, bits, mantissa)
                else:
                    value = as_number(masked(down(words, shift), (1 << bits) - 1)) - zero
                store(weights, (word * each + i) * PANEL + c, LANES, value * scale)


@helper
def _add_whole(codes: Any, code: Code, x_at: int, rows: int, room: Any) -> None:
    (scales, weights, dots, sums), span = room, code[2]
    is_alone = rows == 1 and code[0] == 4
    if is_alone:
        _dot_one_row(codes, span, 4, pointer(x_at, _FLOAT), dots)
    elif code[0] == 4:  # with constants, the loops unroll
        _to_pairs(codes, span, 4, weights)
    else:
        _to_pairs(codes, span, 8, weights)
    right = weights, PANEL, LANES, 2 * LANES, 3 * LANES
    ends = pointer(_ZEROS.ctypes.data, _FLOAT), 0, dots, PANEL
    for row in range(0, rows, TALLEST):
        height, left = min(TALLEST, rows - row), (pointer(x_at + 4 * row * span, _PAIRS), span)
        if not is_alone:
            add_products(height, span // 2, left, right, ends, (weights, 0))
        for i in range(height):
            after = pointer(x_at + 4 * (row + i) * span + 2 * span, _FLOAT)
            step, steps = after[0], after[1]
            for c in range(0, PANEL, LANES):
                dot = as_number(load(dots, i * PANEL + c, LANES))
                dot, at = fma(load(scales, PANEL + c, LANES), -steps, dot), (row + i) * PANEL + c
                added = fma(dot, load(scales, c, LANES) * step, load(sums, at, LANES))
                store(sums, at, LANES, added)


@helper
def _add_floats(codes: Any, code: Code, x_at: int, rows: int, room: Any) -> None:
    (scales, weights, _, sums), (bits, mantissa, span, _, _) = room, code
    right, depth = (weights, PANEL, LANES, 2 * LANES, 3 * LANES), min(span, _DEPTH)
    for k in range(0, span, depth):
        part = moved(codes, k * bits // 32 * PANEL)
        if mantissa == 3:
            _to_floats(part, depth, 8, 3, scales, weights)
        elif mantissa == 1:
            _to_floats(part, depth, 4, 1, scales, weights)
        elif bits == 4:
            _to_floats(part, depth, 4, 0, scales, weights)
        else:
            _to_floats(part, depth, 8, 0, scales, weights)
        for row in range(0, rows, TALLEST):
            left, own = (
                (pointer(x_at + 4 * (row * span + k), _FLOAT), span),
                moved(sums, row * PANEL),
            )
            ends = own, PANEL, own, PANEL
            add_products(min(TALLEST, rows - row), depth, left, right, ends, (weights, 0))


@helper
def _multiply_part(
    part: int, parts: int, like: np.ndarray, code: Code, addresses: Any, sizes: Any
) -> None:
    (x_at, weight_at, bias_at, out_at), (rows, outputs, inputs) = addresses, sizes
    bias, out, span = pointer(bias_at, like), pointer(out_at, like), code[2]
    memory = allocate(4 * PANEL * (2 + _DEPTH + TALLEST + rows))
    scales = pointer(memory, _FLOAT)
    dots = moved(scales, (2 + _DEPTH) * PANEL)
    sums = moved(dots, TALLEST * PANEL)
    room = scales, moved(scales, 2 * PANEL), dots, sums
    panels, slices, size = -(-outputs // PANEL), -(-inputs // span), code[3] + span * code[0] // 8
    for panel in range(panels * part // parts, panels * (part + 1) // parts):
        first, count = panel * PANEL, outputs - panel * PANEL
        for c in range(0, PANEL, LANES):
            start = load(bias, first + c, count - c if bias_at else 0)
            for row in range(rows):
                store(sums, row * PANEL + c, LANES, start)
        for number in range(slices):
            at = weight_at + (panel * slices + number) * size * PANEL
            _read_scales(at, code, scales)
            codes, piece = pointer(at + code[3] * PANEL, _FLOAT), x_at + 4 * number * span * rows
            for c in range(0, PANEL, LANES):
                prefetch(pointer(at, _FLOAT), _LEAD + c)
            if _is_whole(like, code):
                _add_whole(codes, code, piece, rows, room)
            else:
                _add_floats(codes, code, piece, rows, room)
        for row in range(rows):
            for c in range(0, PANEL, LANES):
                store(out, row * outputs + first + c, count - c, load(sums, row * PANEL + c, LANES))
    release(memory)


@kernel
def multiply_packed(
    code: Code,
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
    passes, span = -(-rows // _MAX_ROWS), code[2]
    copy_at = allocate(4 * min(rows, _MAX_ROWS) * -(-inputs // span) * span)
    for turn in range(passes):
        top = rows * turn // passes
        count, to = rows * (turn + 1) // passes - top, out_at + top * outputs * like.itemsize
        x = moved(pointer(x_at, like), top * inputs)
        _copy_rows(x, copy_at, count, inputs, span, _is_whole(like, code))
        work = like, code, (copy_at, weight_at, bias_at, to), (count, outputs, inputs)
        on_threads(_multiply_part, threads, work)
    release(copy_at)
