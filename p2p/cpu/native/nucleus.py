"""Top-k and top-p without a sort: a bisection for the lowest logit that stays."""

from typing import Any

import numpy as np

from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.simd import (
    LANES,
    between,
    exp,
    largest,
    load,
    maximum,
    moved,
    pointer,
    splat,
    store,
    total,
    zero_if_less,
)

# How far below the peak to look for candidates, in turn.
_DEPTHS = (3.0, 6.0, 9.0, 12.0, 16.0, 24.0, np.inf)
_LOWEST = np.finfo(np.float32).min


@helper
def _read(values: Any, at: int, count: int) -> Any:
    """NaN and the lanes past the end become -inf."""
    inside = between(load(values, at, count - at), 0, count - at, -np.inf)
    return maximum(-np.inf, inside)


@helper
def _measure(values: Any, count: int, floor: float, peak: float, by_mass: bool) -> float:
    """The number, or the mass, of the values that reach `floor`."""
    result = 0.0
    for start in range(0, count, 64 * LANES):  # short sums in float32, their sum in float64
        sums = splat(0.0)
        for at in range(start, min(start + 64 * LANES, count), LANES):
            value = _read(values, at, count)
            sums = sums + zero_if_less(value, floor, exp(value - peak) if by_mass else splat(1.0))
        result += total(sums)
    return result


@helper
def _cut(values: Any, count: int, peak: float, goal: float, by_mass: bool, tokens: Any) -> int:
    """Keeps the best values, in their order, until they measure `goal`. Returns how many."""
    low, high, over = np.float32(peak), np.float32(np.inf), 0.0
    for i in range(count):
        low = min(low, values[i])
    middle = np.float32(peak)
    # The values from `low` up reach the goal; those from `high` up measure `over`, and do not.
    while low < middle < high:
        measured = _measure(values, count, middle, peak, by_mass)
        if measured >= goal:
            low = middle
        else:
            high, over = middle, measured
        middle = np.float32(0.5 * np.float64(low) + 0.5 * np.float64(high))
    kept, each = 0, np.exp(np.float64(low - peak)) if by_mass else 1.0
    for i in range(count):
        if values[i] > low or (values[i] == low and over < goal):
            over += each * (values[i] == low)
            values[kept], tokens[kept] = values[i], tokens[i]
            kept += 1
    return kept


@kernel
def keep_nucleus(
    logits_at: int, stride: int, vocabulary: int, top_ks: np.ndarray, top_ps: np.ndarray
) -> None:
    """Sets the other float32 logits to -inf. Of equals, the lower tokens stay."""
    room, tokens = np.empty(vocabulary, np.float32), np.empty(vocabulary, np.int64)
    near = pointer(room.ctypes.data, room)
    for row in range(len(top_ks)):
        values = moved(pointer(logits_at, room), row * stride)
        top_p, by_mass = top_ps[row], top_ks[row] >= vocabulary
        if by_mass and top_p >= 1:
            continue
        top = splat(-np.inf)
        for at in range(0, vocabulary, LANES):
            top = maximum(top, _read(values, at, vocabulary))
        peak = largest(top)
        if not np.isfinite(peak):
            continue
        goal, floor, count = np.float64(top_ks[row]), _LOWEST, 0
        if by_mass:
            goal = top_p * _measure(values, vocabulary, _LOWEST, peak, by_mass)
        for depth in _DEPTHS:
            floor = max(np.float32(peak - depth), _LOWEST)
            if _measure(values, vocabulary, floor, peak, by_mass) >= goal:
                break
        for at in range(0, vocabulary, LANES):
            if largest(_read(values, at, vocabulary)) >= floor:
                for token in range(at, min(at + LANES, vocabulary)):
                    room[count], tokens[count] = values[token], token
                    count += values[token] >= floor
            store(values, at, vocabulary - at, splat(-np.inf))
        count = _cut(near, count, peak, goal, by_mass, tokens)
        if not by_mass and top_p < 1:
            goal = top_p * _measure(near, count, _LOWEST, peak, not by_mass)
            count = _cut(near, count, peak, goal, not by_mass, tokens)
        for i in range(count):
            values[tokens[i]] = room[i]
