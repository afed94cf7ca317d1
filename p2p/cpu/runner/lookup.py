"""vLLM's n-gram drafter: finds a request's last tokens earlier in it, and copies what followed.

A match of n tokens that starts at p scores `n * (longest + 1) + p + 1`: the longest wins, and then
the latest.
"""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from p2p.cpu.runner.registry import on_arrays, replaces_kernel


@replaces_kernel("spec_decode.ngram.speculator:_ngram_scan_kernel")
@on_arrays
def score_matches(
    grid: tuple[int, int],
    all_tokens: Array,
    stride: int,
    slots: Array,
    total_lengths: Array,
    sampled: Array,
    scores: Array,
    scores_stride: int,
    longest: int,
    fewest: int,
    most: int,
    max_padded: int,
    block: int,
    **constants: Any,
) -> None:
    """Writes the best score among each block of starting places."""
    count, _ = grid
    slots = slots[:count]
    lasts = np.minimum(total_lengths[slots], all_tokens.shape[1]) * (sampled[:count] > 0) - 1
    history = all_tokens[slots, : max(lasts.max(), 0) + 1]
    rows, starts = np.nonzero(history == history[np.arange(count), lasts][:, None])
    is_match = starts < lasts[rows]
    scores[:count] = 0
    for n in range(1, most + 1):
        rows, starts = rows[is_match], starts[is_match]
        if n >= fewest:
            np.maximum.at(scores, (rows, starts // block), n * (longest + 1) + starts + 1)
        starts = starts - 1
        is_match = (starts >= 0) & (history[rows, starts] == history[rows, lasts[rows] - n])


@replaces_kernel("spec_decode.ngram.speculator:_ngram_finalize_kernel")
@on_arrays
def copy_continuations(
    grid: tuple[int],
    all_tokens: Array,
    stride: int,
    slots: Array,
    total_lengths: Array,
    sampled: Array,
    last_sampled: Array,
    scores: Array,
    scores_stride: int,
    drafts: Array,
    longest: int,
    *unused: Any,
    **constants: Any,
) -> None:
    """Where there is nothing to copy, the draft is the last sampled token."""
    (count,) = grid
    slots, best = slots[:count, None], scores[:count].max(1, keepdims=True)
    n, start = np.divmod(best - 1, longest + 1)
    places = start + n + np.arange(drafts.shape[1])
    is_known = (best > 0) & (sampled[:count, None] > 0) & (places < total_lengths[slots])
    copied = all_tokens[slots, np.minimum(places, longest - 1)]
    drafts[:count] = np.where(is_known, copied, last_sampled[slots])
