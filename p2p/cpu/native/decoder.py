"""Runs a stack of Llama's decoder layers in one call, with the kernels that each would call."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from p2p.cpu.native.attention import Cache, Likes, Requests, Rule, attend, write_cache
from p2p.cpu.native.elementwise import gate, rms_norm, rotate
from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.matmul import multiply
from p2p.cpu.native.packed import Code, multiply_packed
from p2p.cpu.native.simd import LANES, load, pointer, store


@helper
def _add(like: np.ndarray, x_at: int, y_at: int, count: int) -> None:
    x, y = pointer(x_at, like), pointer(y_at, like)
    for c in range(0, count, LANES):
        store(x, c, count - c, load(x, c, count - c) + load(y, c, count - c))


def _product(code: Code | None, work: Any) -> None:
    raise NotImplementedError


@overload(_product)
def _by_code(code, work):  # type: ignore[no-untyped-def]  # numba compares the two signatures
    """Only the kernel that the model needs is compiled."""
    if code is types.none:
        return lambda code, work: multiply(*work)
    return lambda code, work: multiply_packed(code, *work)


@kernel
def run_layers(
    threads: tuple[int, int],
    likes: Likes,
    layers: np.ndarray,
    codes: tuple[Code | None, ...],
    sizes: tuple[int, int, int],
    epsilon: float,
    cache: Cache,
    slots: np.ndarray,
    requests: Requests,
    rule: Rule,
    angles: tuple[int, int],
    buffers: tuple[int, int, int, int],
) -> None:
    """Updates the hidden states in place.

    A row of `layers` holds addresses: the cache's, two norms' weights, and the weight and bias of
    four products, each with its code if quantized. `buffers` are the hidden states, and room for
    rows of that width, of the widest product and of the widest input. `threads` are for products
    and for attention.
    """
    like, (rows, width, inner), (x, narrow, wide, mixed) = likes[0], sizes, buffers
    heads, kv_heads, size = len(rule[3]), cache[4], cache[5]
    fused, zero, one = (heads + 2 * kv_heads) * size, np.float64(0), np.float64(1)
    joined = heads * size
    key = wide + joined * like.itemsize
    value = key + kv_heads * size * like.itemsize
    for i in range(len(layers)):
        at = layers[i]
        pages = (at[0], *cache[1:])
        rms_norm(like, x, narrow, rows, width, at[1], zero, epsilon)
        _product(codes[0], (threads[0], like, narrow, at[3], at[4], wide, rows, fused, width))
        rotate(like, wide, rows, fused, heads + kv_heads, size, angles[0], angles[1], size // 2)
        write_cache(likes, pages, slots, key, fused, value, fused)
        attend(threads[1], likes, pages, requests, rule, wide, fused, mixed)
        _product(codes[1], (threads[0], like, mixed, at[5], at[6], narrow, rows, width, joined))
        _add(like, x, narrow, rows * width)
        rms_norm(like, x, narrow, rows, width, at[2], zero, epsilon)
        _product(codes[2], (threads[0], like, narrow, at[7], at[8], wide, rows, 2 * inner, width))
        gate(like, wide, mixed, rows, inner, one, zero)
        _product(codes[3], (threads[0], like, mixed, at[9], at[10], narrow, rows, width, inner))
        _add(like, x, narrow, rows * width)
