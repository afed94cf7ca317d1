"""Causal attention that reads the paged cache in place, for prefills and decodes alike.

Each head's part of a cache block is a run of *sheets* of 16 tokens. A sheet holds its values
as [token, channel] and then its keys as [channel, token], so neither product sums across lanes.
A token's result depends on its own context alone: not on the batch, nor on how a prompt was cut.
"""

from typing import Any

import numpy as np

from p2p.engine.cpu.native.jit import helper, kernel
from p2p.engine.cpu.native.simd import (
    LANES,
    between,
    exp,
    fma,
    largest,
    load,
    maximum,
    pointer,
    prefetch,
    splat,
    store,
    total,
)
from p2p.engine.cpu.native.threads import on_threads

SHEET = LANES
_ROWS = 4  # pairs of a token and a query head that share one pass over the cache

# Where the cache is: address, block stride, head stride, block size, KV heads, head size.
Cache = tuple[int, int, int, int, int, int]


@helper
def _sheet(cache: Cache, block: int, head: int, offset: int) -> int:
    _, block_stride, head_stride, _, _, size = cache
    return block * block_stride + head * head_stride + offset // SHEET * 2 * SHEET * size


@kernel
def write_cache(
    like: np.ndarray,
    cache: Cache,
    slots: np.ndarray,
    key_at: int,
    key_stride: int,
    value_at: int,
    value_stride: int,
) -> None:
    """Stores each token's key and value in its slot. A negative slot is padding."""
    cache_at, _, _, block_size, kv_heads, size = cache
    pages, keys, values = pointer(cache_at, like), pointer(key_at, like), pointer(value_at, like)
    for token in range(len(slots)):
        if slots[token] < 0:
            continue
        block, offset = divmod(slots[token], block_size)
        lane = offset % SHEET
        for head in range(kv_heads):
            sheet = _sheet(cache, block, head, offset)
            for c in range(size):
                pages[sheet + lane * size + c] = values[token * value_stride + head * size + c]
            for c in range(size):
                pages[sheet + (size + c) * SHEET + lane] = keys[
                    token * key_stride + head * size + c
                ]


@helper
def _accumulate(sums: Any, factors: Any, at: int, stride: int, left: Any, right: Any) -> Any:
    """Adds the product of four numbers and two vectors to eight sums."""
    a, b = splat(factors[at]), splat(factors[at + stride])
    c, d = splat(factors[at + 2 * stride]), splat(factors[at + 3 * stride])
    return (
        fma(a, left, sums[0]),
        fma(a, right, sums[1]),
        fma(b, left, sums[2]),
        fma(b, right, sums[3]),
        fma(c, left, sums[4]),
        fma(c, right, sums[5]),
        fma(d, left, sums[6]),
        fma(d, right, sums[7]),
    )


@helper
def _zeros() -> Any:
    zero = splat(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@helper
def _score(
    pages: Any, sheets: Any, span: Any, queries: Any, size: int, scores: Any, width: int
) -> None:
    """Multiplies the queries by the keys of every sheet that the span of positions touches."""
    last = (span[1] - 1) // SHEET
    for index in range(span[0] // SHEET, last + 1, 2):
        left, right = sheets[index], sheets[min(index + 1, last)]
        sums = _zeros()
        for c in range(size):
            # The values are read next, and lie where no hardware prefetcher would look.
            prefetch(pages, left + c * SHEET)
            prefetch(pages, right + c * SHEET)
            at = (size + c) * SHEET
            keys = load(pages, left + at, LANES), load(pages, right + at, LANES)
            sums = _accumulate(sums, queries, c, size, keys[0], keys[1])
        for i in range(2 * _ROWS):
            store(scores, i // 2 * width + (index + i % 2) * SHEET, LANES, sums[i])


@helper
def _soften(
    scores: Any, row: int, span: Any, seen: Any, cap: float, slope: float, sink: float
) -> float:
    """Turns a row of scores into weights, zero outside `seen`, and returns their sum."""
    start = span[0] // SHEET * SHEET
    if slope != 0:
        for position in range(seen[0], seen[1]):
            scores[row + position] += slope * (position + 1 - seen[1])
    top = splat(sink)
    for at in range(start, span[1], LANES):
        score = load(scores, row + at, LANES)
        if cap != 0:
            score = cap - 2 * cap / (exp(score * (2 / cap)) + 1.0)
        # Lanes past the last token hold whatever an earlier request left, NaN included.
        score = between(score, seen[0] - at, seen[1] - at, -np.inf)
        store(scores, row + at, LANES, score)
        top = maximum(top, score)
    peak = largest(top)
    mass = splat(0.0)
    for at in range(start, span[1], LANES):
        weight = exp(load(scores, row + at, LANES) - peak)
        store(scores, row + at, LANES, weight)
        mass = mass + weight
    return total(mass) + np.exp(sink - peak)


@helper
def _mix(
    pages: Any, sheets: Any, span: Any, channel: int, size: int, weights: Any, width: int
) -> Any:
    """The weighted sums of 32 channels of the values. Lanes past the head's end are junk."""
    sums = _zeros()
    for index in range(span[0] // SHEET, (span[1] - 1) // SHEET + 1):
        base = sheets[index] + channel - index * SHEET * size
        for position in range(max(span[0], index * SHEET), min(span[1], (index + 1) * SHEET)):
            at = base + position * size
            values = load(pages, at, LANES), load(pages, at + LANES, LANES)
            sums = _accumulate(sums, weights, position, width, values[0], values[1])
    return sums


@helper
def _attend_part(
    part: int,
    parts: int,
    like: np.ndarray,
    cache: Cache,
    block_table: np.ndarray,
    query_starts: np.ndarray,
    lengths: np.ndarray,
    longest: int,
    query_at: int,
    query_stride: int,
    out_at: int,
    scale: float,
    window: int,
    cap: float,
    slopes: np.ndarray,
    sinks: np.ndarray,
) -> None:
    """Writes [token, head, channel] to `out_at`, for one in every `parts` tiles of rows."""
    cache_at, _, _, block_size, kv_heads, size = cache
    pages, query, out = pointer(cache_at, like), pointer(query_at, like), pointer(out_at, like)
    heads = len(slopes)
    group = heads // kv_heads
    width = (longest // SHEET + 3) * SHEET
    sheets = np.empty(width // SHEET, np.int64)
    targets = np.empty(_ROWS, np.int64)
    scratch = np.empty(_ROWS * (width + size + 1) + LANES, np.float32)
    aligned = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    scores = pointer(aligned, scratch)
    queries = pointer(aligned + 4 * _ROWS * width, scratch)
    masses = pointer(aligned + 4 * _ROWS * (width + size), scratch)

    tile = 0
    for request in range(len(lengths)):
        first_token = query_starts[request]
        tokens = query_starts[request + 1] - first_token
        past = lengths[request] - tokens
        rows = tokens * group
        for kv_head in range(kv_heads):
            for index in range(
                max(0, past + 1 - window) // SHEET, (past + tokens - 1) // SHEET + 1
            ):
                column, offset = divmod(index * SHEET, block_size)
                sheets[index] = _sheet(cache, block_table[request, column], kv_head, offset)
            for first in range(0, rows, _ROWS):
                tile += 1
                if tile % parts != part:
                    continue
                count = min(_ROWS, rows - first)
                span = (
                    max(0, past + first // group + 1 - window),
                    past + (first + count - 1) // group + 1,
                )
                for i in range(_ROWS):
                    token, member = divmod(first + min(i, count - 1), group)
                    head = kv_head * group + member
                    targets[i] = ((first_token + token) * heads + head) * size
                    source = (first_token + token) * query_stride + head * size
                    for c in range(0, size, LANES):
                        scaled = load(query, source + c, size - c) * scale
                        store(queries, i * size + c, size - c, scaled)
                _score(pages, sheets, span, queries, size, scores, width)
                for i in range(count):
                    token, member = divmod(first + i, group)
                    head = kv_head * group + member
                    seen = max(0, past + token + 1 - window), past + token + 1
                    masses[i] = _soften(
                        scores, i * width, span, seen, cap, slopes[head], sinks[head]
                    )
                for channel in range(0, size, 2 * LANES):
                    sums = _mix(pages, sheets, span, channel, size, scores, width)
                    for i in range(2 * count):
                        c = channel + i % 2 * LANES
                        store(out, targets[i // 2] + c, size - c, sums[i] / masses[i // 2])


@kernel
def attend(threads: int, *args: Any) -> None:
    """Runs `_attend_part` on every thread."""
    on_threads(_attend_part, threads, args)
