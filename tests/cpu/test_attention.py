"""Paged attention against the textbook formula."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from p2p.cpu.attention import Batch, PagedAttention

BLOCKS_EACH = 7


def textbook(query, key, value, window=None, cap=None, slopes=None, sinks=None):
    group = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(group, dim=1) for x in (key, value))
    scores = torch.einsum("qhc,khc->hqk", query.double(), key) * 0.3
    behind = torch.arange(len(query))[:, None] - torch.arange(len(query))
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if slopes:
        scores -= torch.tensor(slopes)[:, None, None] * behind
    scores.masked_fill_((behind < 0) | (behind >= (window or len(query))), -torch.inf)
    mass = scores.exp().sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khc->qhc", scores.exp() / mass, value)


def paged(requests, steps, window=None, cap=None, slopes=None, sinks=None, block=32):
    """Feeds each request its number of tokens in each step, over a cache that starts as NaN."""
    query, key, _ = requests[0]
    heads, (kv_heads, size) = query.shape[1], key.shape[1:]
    layer = PagedAttention(heads, size, 0.3, kv_heads, slopes, window, "auto", cap, sinks=sinks)
    blocks = BLOCKS_EACH * len(requests)
    cache = torch.full((blocks, kv_heads, block, 2 * size), torch.nan, dtype=query.dtype)
    table = torch.randperm(blocks, dtype=torch.int32).view(-1, BLOCKS_EACH).numpy()
    done, outputs = np.zeros(len(requests), np.int32), [[] for _ in requests]
    for counts in steps:
        rows = np.repeat(np.arange(len(requests)), counts)
        spans = [np.arange(start, start + n) for start, n in zip(done, counts, strict=True)]
        at = np.concatenate(spans)
        done = done + np.int32(counts)
        slots = table[rows, at // block] * block + at % block
        batch = Batch(slots, table, np.int32([0, *accumulate(counts)]), done)
        q, k, v = (
            torch.cat([r[i][s] for r, s in zip(requests, spans, strict=True)]) for i in range(3)
        )
        result = layer.forward(None, q, k, v, cache, batch, torch.empty_like(q))
        for pieces, piece in zip(outputs, result.split(counts), strict=True):
            pieces.append(piece)
    return [torch.cat(pieces) for pieces in outputs]


def random_requests(lengths, heads=6, kv_heads=2, size=32, dtype=torch.float32):
    torch.manual_seed(0)
    return [
        [torch.randn(n, h, size).to(dtype) for h in (heads, kv_heads, kv_heads)] for n in lengths
    ]


LENGTHS = [100, 3, 35]
STEPS = [[47, 1, 16], [52, 1, 0], [1, 1, 19]]


@pytest.mark.parametrize(
    "shape",
    [(9, 3, 64), (4, 4, 80), (5, 1, 8), (2, 2, 24), (4, 2, 4), (2, 1, 5)],
    ids=["grouped", "80 channels", "one KV head", "24 channels", "4 channels", "5 channels"],
)
def test_any_shape_of_heads_ignores_what_the_cache_held_before(shape):
    requests = random_requests(LENGTHS, *shape)

    assert_close(paged(requests, STEPS), [textbook(*r).float() for r in requests])


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 20},
        {"cap": 2.0},
        {"slopes": [0.5, 0.25, 0.1, 0.05, 0.02, 0.01]},
        {"sinks": torch.linspace(-2, 4, 6), "window": 33},
    ],
    ids=lambda options: " and ".join(options),
)
def test_windows_caps_slopes_and_sinks_apply(options):
    requests = random_requests(LENGTHS)

    expected = [textbook(*r, **options).float() for r in requests]
    assert_close(paged(requests, STEPS, **options), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("size", "window"), [(32, None), (80, 20), (8, 33), (4, None), (5, 20)])
def test_16_bit_types_lose_only_the_rounding_of_weights_and_results(dtype, size, window):
    requests = random_requests(LENGTHS, size=size, dtype=dtype)

    expected = [textbook(*r, window=window).to(dtype) for r in requests]
    epsilon = torch.finfo(dtype).eps
    assert_close(paged(requests, STEPS, window=window), expected, atol=epsilon, rtol=epsilon)


@pytest.mark.parametrize("block", [16, 48, 128])
def test_the_bits_do_not_depend_on_the_block_size(block):
    requests = random_requests(LENGTHS)

    assert_close(paged(requests, STEPS, block=block), paged(requests, STEPS), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bits_depend_on_neither_the_batch_nor_the_cuts_nor_the_threads(dtype, monkeypatch):
    requests = random_requests(LENGTHS, dtype=dtype)
    (alone,) = paged(requests[:1], [[1]] * 100, window=40)

    monkeypatch.setattr("p2p.cpu.attention.threads_for", lambda work: 3)
    assert torch.equal(paged(requests, STEPS, window=40)[0], alone)
