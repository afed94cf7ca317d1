"""Causal attention that reads the paged cache in place, for prefills and decodes alike.

A *page* is one head's part of a cache block. It holds its values as [token, channel], and then its
keys in *sheets* of 16 tokens as [channel, token], so neither product sums across lanes. Where the
factors are bfloat16, neighbours along the first of those axes share a 32-bit word.
A token's result depends on its own context alone: not on the batch, nor on how a prompt was cut.
"""

from typing import Any

import numpy as np

from p2p.cpu.native.jit import helper, kernel
from p2p.cpu.native.simd import (
    LANES,
    allocate,
    between,
    exp,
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
from p2p.cpu.native.tiles import TALLEST, WIDTH, add_products, per_word

SHEET = LANES
_FLOAT, _ZEROS = np.empty(0, np.float32), np.zeros(WIDTH, np.float32)

# The cache's element type, and that of the factors: the queries and the weights.
Likes = tuple[np.ndarray, np.ndarray]
# Where the cache is: address, block stride, head stride, block size, KV heads, head size.
Cache = tuple[int, int, int, int, int, int]
# The block table, each request's first query, and each request's length.
Requests = tuple[np.ndarray, np.ndarray, np.ndarray]
# The scale, the window, the cap on scores, and each head's slope and sink.
Rule = tuple[float, int, float, np.ndarray, np.ndarray]


@helper
def _places(cache: Cache, slot: int, each: int) -> tuple[int, int]:
    """Where the first head's value and key of a slot start."""
    _, block_stride, _, block_size, _, size = cache
    block, offset = divmod(slot, block_size)
    page, lane = block * block_stride, offset % SHEET
    value = page + (offset - offset % each) * size + offset % each
    return value, page + (block_size + offset - lane) * size + lane * each


@kernel
def write_cache(
    likes: Likes,
    cache: Cache,
    slots: np.ndarray,
    key_at: int,
    key_stride: int,
    value_at: int,
    value_stride: int,
) -> None:
    """Stores each token's key and value in its slot. A negative slot is padding."""
    cache_at, _, head_stride, _, kv_heads, size = cache
    like, each = likes[0], per_word(likes[1])
    for token in range(len(slots)):
        if slots[token] < 0:
            continue
        value, key = _places(cache, slots[token], each)
        next_value, next_key = _places(cache, slots[min(token + 1, len(slots) - 1)], each)
        for head in range(kv_heads):
            page = moved(pointer(cache_at, like), head * head_stride)
            keys = moved(pointer(key_at, like), token * key_stride + head * size)
            values = moved(pointer(value_at, like), token * value_stride + head * size)
            for c in range(0, size, each):
                prefetch(page, next_value + c * each)
                prefetch(page, next_key + c * SHEET)
                for i in range(each):
                    page[key + c * SHEET + i] = keys[c + i]
                    # A word's later token gets a weight of 0 for now, which would not undo a NaN.
                    page[value - value % each + (c + i) * each + each - 1] = 0
                    page[value + (c + i) * each] = values[c + i]


@helper
def _score(height: int, cache: Cache, pages: Any, span: Any, left: Any, scores: Any) -> None:
    """Multiplies the queries by the keys of every sheet that the span of positions touches."""
    (memory, table, head, length, following), (rows, width) = pages, scores
    _, block_stride, _, block_size, _, size = cache
    each, sheet = per_word(left[0]), SHEET * size
    at = span[0] - span[0] % SHEET
    column = at // block_size
    while at < span[1]:
        end = (column + 1) * block_size
        stop = min(at + WIDTH, end, span[1])
        last = (stop - 1 - at) // SHEET * sheet
        here = table[column] * block_stride + head + (2 * block_size + at - end) * size
        column += stop == end
        coming, count = following
        if stop < span[1]:
            coming = table[column] * block_stride + head + (stop - column * block_size) * size
            count = length - stop
        right = moved(memory, here), SHEET * each, min(sheet, last), min(2 * sheet, last), last
        ends = pointer(_ZEROS.ctypes.data, _FLOAT), 0, moved(rows, at), width
        pace = min(max(count, 0) + SHEET - 1, WIDTH) // SHEET * SHEET * each
        fetch = moved(memory, coming + block_size * size), pace
        add_products(height, size // each, left, right, ends, fetch)
        at = stop


@helper
def _soften(
    scores: Any, weights: Any, row: int, span: Any, seen: Any, rule: Rule, head: int
) -> float:
    """Turns a row of scores into weights, zero outside `seen`, and returns their sum."""
    scale, _, cap, slopes, sinks = rule
    start, stop = span[0] // SHEET * SHEET, -(-span[1] // SHEET) * SHEET
    if slopes[head] != 0 or cap != 0:
        for position in range(seen[0], seen[1]):
            scores[row + position] += slopes[head] / scale * (position + 1 - seen[1])
        for at in range(row + start, row + stop if cap != 0 else 0, LANES):
            bent = 1.0 - 2.0 / (exp(load(scores, at, LANES) * (2 * scale / cap)) + 1.0)
            store(scores, at, LANES, bent * (cap / scale))
    # Lanes past the last token hold whatever an earlier request left, NaN included.
    for edge in ((start, seen[0]), (seen[1] // SHEET * SHEET, stop)):
        for at in range(edge[0], edge[1], LANES):
            score = between(load(scores, row + at, LANES), seen[0] - at, seen[1] - at, -np.inf)
            store(scores, row + at, LANES, score)
    top = splat(-np.inf)
    for at in range(row + start, row + stop, LANES):
        top = maximum(top, load(scores, at, LANES))
    peak = max(largest(top), np.float32(sinks[head] / scale))
    mass = splat(0.0)
    for at in range(row + start, row + stop, LANES):
        weight = exp((load(scores, at, LANES) - peak) * scale)
        store(weights, at, LANES, weight)
        mass = mass + weight
    return total(mass) + (np.exp(sinks[head] - peak * scale) if sinks[head] > -np.inf else 0.0)


@helper
def _mix(height: int, cache: Cache, pages: Any, span: Any, weights: Any, sums: Any) -> None:
    """The weighted sums of the values. Past the head's end they are junk."""
    (memory, table, head, length, following), (rows, width) = pages, sums
    _, block_stride, _, block_size, _, size = cache
    each = per_word(weights)
    line, first = LANES * each, span[0] - span[0] % each
    at, column = first, first // block_size
    while at < span[1]:
        end = (column + 1) * block_size
        stop = min(end, span[1])
        here = table[column] * block_stride + head + (block_size + at - end) * size
        column += 1
        coming, count = following
        if stop < span[1]:
            coming, count = table[column] * block_stride + head, length - stop
        depth, wanted = (stop - at + each - 1) // each, min(max(count, 0), block_size) * size
        pace = min(WIDTH * each, wanted // depth)
        for channel in range(0, size, WIDTH):
            right = moved(memory, here + channel * each), size * each, line, 2 * line, 3 * line
            own = moved(rows, channel)
            source = own if at > first else pointer(_ZEROS.ctypes.data, _FLOAT)
            ends = source, width * (at > first), own, width
            fetch = moved(memory, coming), pace
            add_products(height, depth, (moved(weights, at), width), right, ends, fetch)
            coming, wanted = coming + pace * depth, wanted - pace * depth
        for c in range(0, wanted, line):
            prefetch(memory, coming + c)
        at = stop


@helper
def _below(row: tuple[int, int], group: int) -> Any:
    """The next pair of a token and a member of the group of query heads."""
    return (row[0], row[1] + 1) if row[1] + 1 < group else (row[0] + 1, np.int64(0))


@helper
def _attend_part(
    part: int,
    parts: int,
    likes: Likes,
    cache: Cache,
    requests: Requests,
    rule: Rule,
    query_at: int,
    query_stride: int,
    out_at: int,
) -> None:
    """Takes one share of the tiles. A tile's rows are pairs of a token and a query head."""
    (like, factors), (block_table, starts, lengths) = likes, requests
    cache_at, block_stride, head_stride, _, kv_heads, size = cache
    memory, query, out = pointer(cache_at, like), pointer(query_at, like), pointer(out_at, like)
    window, heads, count = rule[1], len(rule[3]), len(lengths)
    group, longest, work = heads // kv_heads, size, 0
    for request in range(count):
        tokens = starts[request + 1] - starts[request]
        longest = max(longest, lengths[request])
        work += tokens * min(lengths[request] - (tokens - 1) // 2, window)
    width = (longest // WIDTH + 2) * WIDTH + LANES
    area = 4 * TALLEST * width
    room = allocate(3 * area + 64)
    scores, weights = pointer(room, _FLOAT), pointer(room + area, factors)
    queries, masses = pointer(room + 2 * area, factors), pointer(room + 3 * area, _FLOAT)

    done, share = 0, work * heads // parts + 1
    lowest, highest = part * share, (part + 1) * share if part + 1 < parts else 1 << 62
    for request in range(count):
        first_token, length = np.int64(starts[request]), np.int64(lengths[request])
        tokens, after = starts[request + 1] - first_token, min(request + 1, count - 1)
        past, tiles = length - tokens, -(-tokens * group // TALLEST)
        low, taller = divmod(tokens * group, max(tiles, 1))
        table = pointer(block_table.ctypes.data + request * block_table.strides[0], block_table)
        for kv_head in range(kv_heads):
            # While the last tile of one head runs, the first page of the next is fetched.
            following = table[0] * block_stride + (kv_head + 1) * head_stride, length
            if kv_head + 1 == kv_heads:
                following = block_table[after, 0] * block_stride, np.int64(lengths[after])
            token, member = 0, 0
            for tile in range(tiles):
                height, top = low + (tile < taller), (token, member)
                token, member = divmod(token * group + member + height, group)
                span = max(0, past + top[0] + 1 - window), past + token + (member > 0)
                is_mine = lowest <= done < highest
                done += height * (span[1] - span[0])
                if not is_mine:
                    continue
                ahead = following[0], following[1] * (tile + 1 == tiles)
                pages = memory, table, kv_head * head_stride, length * (tile == 0), ahead
                row = top
                for i in range(height):
                    at = (first_token + row[0]) * query_stride + (kv_head * group + row[1]) * size
                    for c in range(0, size, LANES):
                        store(queries, i * size + c, size - c, load(query, at + c, size - c))
                    row = _below(row, group)
                _score(height, cache, pages, span, (queries, size), (scores, width))
                row = top
                for i in range(height):
                    seen = max(0, past + row[0] + 1 - window), past + row[0] + 1
                    head = kv_head * group + row[1]
                    masses[i] = _soften(scores, weights, i * width, span, seen, rule, head)
                    row = _below(row, group)
                _mix(height, cache, pages, span, weights, (scores, width))
                row = top
                for i in range(height):
                    at = ((first_token + row[0]) * heads + kv_head * group + row[1]) * size
                    for c in range(0, size, LANES):
                        store(out, at + c, size - c, load(scores, i * width + c, LANES) / masses[i])
                    row = _below(row, group)
    release(room)


@kernel
def attend(
    threads: int,
    likes: Likes,
    cache: Cache,
    requests: Requests,
    rule: Rule,
    query_at: int,
    query_stride: int,
    out_at: int,
) -> None:
    """Writes [token, head, channel] to `out_at`."""
    work = likes, cache, requests, rule, query_at, query_stride, out_at
    on_threads(_attend_part, threads, work)
