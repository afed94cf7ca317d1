"""Changes logits as a request asks: masks, biases, penalties, temperature, min-p, top-k and top-p.

Logits are float32 here, but for the grammar's. `slots` takes a row of them to its request, and
`drafts_before` counts the drafted tokens that lie between that row and the request's output.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from p2p.cpu.native.nucleus import keep_nucleus
from p2p.cpu.runner.registry import on_arrays, replaces, replaces_kernel


def _rows_where(is_asked: Array, slots: Array) -> Iterator[tuple[int, int]]:
    """Each row, with its slot, whose request `is_asked` marks."""
    rows = np.flatnonzero(is_asked[slots])
    return zip(rows.tolist(), slots[rows].tolist(), strict=True)


def _bits(words: Array, count: int) -> Array:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(bool)


def _drafts(input_ids: Array, drafts_before: Array, row: int) -> Array:
    return input_ids[row + 1 - drafts_before[row] : row + 1]


@replaces_kernel("structured_outputs:_apply_grammar_bitmask_kernel")
def apply_grammar(
    grid: Any,
    logits: torch.Tensor,
    logits_stride: int,
    places: torch.Tensor,
    logit_starts: torch.Tensor,
    masks: torch.Tensor,
    *unused: Any,
    **constants: int,
) -> None:
    starts = logit_starts.tolist()
    for place, mask in zip(places.tolist(), masks.numpy(), strict=True):
        request, offset = divmod(place, constants["MASK_STRIDE"])
        if (row := starts[request] + offset) < starts[request + 1]:
            logits[row].masked_fill_(torch.from_numpy(_bits(~mask, logits.shape[1])), -np.inf)


@replaces("sample.logit_bias:apply_logit_bias")
@on_arrays
def apply_logit_bias(
    logits: Array,
    slots: Array,
    positions: Array,
    num_allowed: Array,
    allowed: Array,
    num_biased: Array,
    biased: Array,
    biases: Array,
    min_lengths: Array,
    num_stops: Array,
    may_stop_early: Array,
    stops: Array,
    check_all_masked_rows: bool = False,
) -> None:
    for row, slot in _rows_where(num_allowed, slots):
        tokens = allowed[slot, : num_allowed[slot]]
        kept = logits[row, tokens]
        logits[row] = -np.inf
        logits[row, tokens] = kept
    for row, slot in _rows_where(num_biased, slots):
        logits[row, biased[slot, : num_biased[slot]]] += biases[slot, : num_biased[slot]]
    for row, slot in _rows_where(num_stops, slots):
        if positions[row] + 1 < min_lengths[slot]:
            tokens = stops[slot, : num_stops[slot]]
            before = logits[row, tokens]
            logits[row, tokens] = -np.inf
            # A grammar that allows nothing but a stop wins over min_tokens.
            if check_all_masked_rows and may_stop_early[slot] and logits[row].max() == -np.inf:
                logits[row, tokens] = np.where(np.isfinite(before), before, -np.inf)


@replaces("sample.penalties:bincount")
@on_arrays
def count_tokens(
    slots: Array,
    all_tokens: Array,
    prompt_lengths: Array,
    prefill_lengths: Array,
    in_prompt: Array,
    output_counts: Array,
    longest: int,
) -> None:
    for slot in slots:
        prompt, output = np.split(all_tokens[slot, : prefill_lengths[slot]], [prompt_lengths[slot]])
        is_present = np.zeros(32 * in_prompt.shape[1], bool)
        is_present[prompt] = True
        in_prompt[slot] = np.packbits(is_present, bitorder="little").view(np.int32)
        output_counts[slot] = 0
        np.add.at(output_counts[slot], output, 1)


@replaces("sample.penalties:apply_penalties")
@on_arrays
def apply_penalties(
    logits: Array,
    slots: Array,
    input_ids: Array,
    drafts_before: Array,
    repetition: Array,
    frequency: Array,
    presence: Array,
    in_prompt: Array,
    output_counts: Array,
) -> None:
    for row, slot in _rows_where((repetition != 1) | (frequency != 0) | (presence != 0), slots):
        counts = output_counts[slot].copy()
        np.add.at(counts, _drafts(input_ids, drafts_before, row), 1)
        seen = np.flatnonzero((counts > 0) | _bits(in_prompt[slot], len(counts)))
        values, counts = logits[row, seen], counts[seen].astype(np.float32)
        values *= np.where(values > 0, 1 / repetition[slot], repetition[slot])
        logits[row, seen] = values - frequency[slot] * counts - presence[slot] * (counts > 0)


@replaces("sample.bad_words:apply_bad_words")
@on_arrays
def apply_bad_words(
    logits: Array,
    slots: Array,
    word_tokens: Array,
    word_starts: Array,
    num_words: Array,
    all_tokens: Array,
    prompt_lengths: Array,
    total_lengths: Array,
    input_ids: Array,
    drafts_before: Array,
    max_words: int,
) -> None:
    for row, slot in _rows_where(num_words, slots):
        output = all_tokens[slot, prompt_lengths[slot] : total_lengths[slot]].tolist()
        output += _drafts(input_ids, drafts_before, row).tolist()
        for start, end in pairwise(word_starts[slot, : num_words[slot] + 1].tolist()):
            *opening, last = word_tokens[slot, start:end].tolist()
            if not opening or output[-len(opening) :] == opening:
                logits[row, last] = -np.inf


@replaces("sample.gumbel:apply_temperature")
@on_arrays
def apply_temperature(logits: Array, slots: Array, temperatures: Array) -> None:
    for row, slot in _rows_where((temperatures != 0) & (temperatures != 1), slots):
        logits[row] /= temperatures[slot]


@replaces("sample.min_p:apply_min_p")
@on_arrays
def apply_min_p(logits: Array, slots: Array, min_p: Array) -> None:
    for row, slot in _rows_where(min_p, slots):
        values = logits[row]
        values[values < values.max() + np.log(min_p[slot])] = -np.inf


@replaces("vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p")
def apply_top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    if k is None and p is None:
        return logits
    logits = logits.float()
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    count, vocabulary = logits.shape
    top_ks = np.full(count, vocabulary) if k is None else k.numpy().astype(np.int64)
    top_ps = np.ones(count) if p is None else p.numpy().astype(np.float64)
    keep_nucleus(logits.data_ptr(), logits.stride(0), vocabulary, top_ks, top_ps)
    return logits
