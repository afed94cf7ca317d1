"""Norm, gate and rotation, each in one pass. They compute in float32 and round once."""

import numpy as np

from p2p.cpu.native.jit import kernel
from p2p.cpu.native.simd import LANES, exp, fma, load, pointer, splat, store, total


@kernel
def rms_norm(
    like: np.ndarray,
    x_at: int,
    out_at: int,
    rows: int,
    width: int,
    weight_at: int,
    weight_offset: float,
    epsilon: float,
) -> None:
    """Scales each row to a mean square of one, and then by `weight + weight_offset`."""
    x, out, weight = pointer(x_at, like), pointer(out_at, like), pointer(weight_at, like)
    for row in range(0, rows * width, width):
        squares = splat(0.0)
        for c in range(0, width, LANES):
            value = load(x, row + c, width - c)
            squares = fma(value, value, squares)
        scale = 1 / np.sqrt(total(squares) / width + epsilon)
        for c in range(0, width, LANES):
            gain = load(weight, c, width - c) + weight_offset
            store(out, row + c, width - c, load(x, row + c, width - c) * scale * gain)


@kernel
def gate(
    like: np.ndarray, x_at: int, out_at: int, rows: int, width: int, linear: float, cubic: float
) -> None:
    """For rows [g, u] of two widths: g * sigmoid(linear * g + cubic * g^3) * u."""
    x, out = pointer(x_at, like), pointer(out_at, like)
    for row in range(rows):
        for c in range(0, width, LANES):
            g = load(x, 2 * row * width + c, width - c)
            u = load(x, (2 * row + 1) * width + c, width - c)
            falling = exp(fma(g * g, -cubic, -linear) * g)
            store(out, row * width + c, width - c, g / (falling + 1.0) * u)


@kernel
def rotate(
    like: np.ndarray,
    x_at: int,
    tokens: int,
    token_stride: int,
    heads: int,
    head_stride: int,
    cos_at: int,
    sin_at: int,
    half: int,
) -> None:
    """Turns channels c and c + half of every head in place, by the token's c-th angle.

    The tables have a row of `2 * half` elements for each token, of which the first half is read.
    """
    x, cosines, sines = pointer(x_at, like), pointer(cos_at, like), pointer(sin_at, like)
    for token in range(tokens):
        for c in range(0, half, LANES):
            cos = load(cosines, 2 * half * token + c, half - c)
            sin = load(sines, 2 * half * token + c, half - c)
            for head in range(heads):
                at = token * token_stride + head * head_stride + c
                low, high = load(x, at, half - c), load(x, at + half, half - c)
                store(x, at, half - c, low * cos - high * sin)
                store(x, at + half, half - c, high * cos + low * sin)
