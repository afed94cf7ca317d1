"""Builds a step's inputs from the requests' state, and records its results there.

`idx_mapping` takes a row of the batch to its request's slot. vLLM passes some arguments by name,
so they keep its names.
"""

import numpy as np
import torch
from numpy import ndarray as Array

from p2p.cpu.runner.registry import on_arrays, replaces, spread


def _lengths(starts: Array, count: int) -> Array:
    return starts[1 : count + 1] - starts[:count]


@replaces("input_batch:prepare_prefill_inputs")
@on_arrays
def prepare_prefill_inputs(
    input_ids: Array,
    next_prefill_tokens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    prefill_len: Array,
    num_computed_tokens: Array,
) -> None:
    for row in np.flatnonzero(num_computed_tokens[idx_mapping] < prefill_len[idx_mapping]):
        slot, (start, end) = idx_mapping[row], query_start_loc[row : row + 2]
        done = num_computed_tokens[slot]
        after = done + end - start
        input_ids[start:end] = all_token_ids[slot, done:after]
        coming = all_token_ids[slot, after : prefill_len[slot]][: len(next_prefill_tokens)]
        next_prefill_tokens[:, slot] = 0
        next_prefill_tokens[: len(coming), slot] = coming


@replaces("input_batch:prepare_pos_seq_lens")
@on_arrays
def prepare_pos_seq_lens(
    idx_mapping: Array,
    query_start_loc: Array,
    num_computed_tokens: Array,
    pos: Array,
    seq_lens: Array,
) -> None:
    count = len(idx_mapping)
    done, lengths = num_computed_tokens[idx_mapping], _lengths(query_start_loc, count)
    seq_lens[:count] = done + lengths
    seq_lens[count:] = 0
    rows, offsets = spread(lengths)
    pos[query_start_loc[0] : query_start_loc[count]] = done[rows] + offsets


@replaces("input_batch:combine_sampled_and_draft_tokens")
@on_arrays
def combine_sampled_and_draft_tokens(
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    cu_num_logits: Array,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> torch.Tensor:
    counts = _lengths(cu_num_logits, len(idx_mapping))
    rows, offsets = spread(counts)
    indices = np.zeros(num_logits, np.int64)
    indices[: len(rows)] = places = query_start_loc[rows + 1] - counts[rows] + offsets
    slots, drafts = idx_mapping[rows], offsets - num_new_sampled_tokens
    generated = seq_lens[rows] - prefill_len[slots]
    is_sampled = (drafts < 0) & (generated >= counts[rows])
    input_ids[places[is_sampled]] = last_sampled_tokens.reshape(-1)[slots[is_sampled]]
    is_draft = (drafts >= 0) & (generated > 0)
    input_ids[places[is_draft]] = draft_tokens[slots[is_draft], drafts[is_draft]]
    return torch.from_numpy(indices)


@replaces("input_batch:expand_idx_mapping")
@on_arrays
def expand_idx_mapping(
    idx_mapping: Array, total_num_logits: int, cu_num_logits: Array, max_expand_len: int
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, offsets = spread(_lengths(cu_num_logits, len(idx_mapping)))
    return torch.from_numpy(idx_mapping[rows]), torch.from_numpy(offsets.astype(np.int32))


@replaces("input_batch:get_num_sampled_and_rejected")
@on_arrays
def get_num_sampled_and_rejected(
    num_sampled: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    idx_mapping: Array,
    prefill_len: Array,
    single_token: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    count = len(idx_mapping)
    if single_token:
        num_sampled[:count] = 1
    is_past_prompt = seq_lens[:count] >= prefill_len[idx_mapping]
    num_sampled[:count] *= is_past_prompt
    rejected = np.zeros_like(num_sampled)
    rejected[:count] = (_lengths(cu_num_logits, count) - num_sampled[:count]) * is_past_prompt
    return torch.from_numpy(num_sampled), torch.from_numpy(rejected)


@replaces("input_batch:post_update")
@on_arrays
def post_update(
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array | None,
    sampled_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    total_len: Array,
    draft_tokens: Array | None = None,
    draft_tokens_out: Array | None = None,
) -> None:
    """A negative slot is a request that has gone. Earlier stages pass no `query_start_loc`."""
    rows = np.flatnonzero(idx_mapping >= 0)
    slots, counts = idx_mapping[rows], num_sampled[rows]
    if draft_tokens is not None and draft_tokens_out is not None:
        draft_tokens_out[slots] = draft_tokens[rows]

    runs, offsets = spread(counts)
    owners, tokens = slots[runs], sampled_tokens[rows[runs], offsets]
    # The token sampled from a full context has no place, and is never read.
    places = total_len[owners] + offsets
    fits = places < all_token_ids.shape[1]
    all_token_ids[owners[fits], places[fits]] = tokens[fits]
    is_last = offsets == counts[runs] - 1
    last_sampled_tokens.reshape(-1)[owners[is_last]] = tokens[is_last]
    total_len[slots] += counts
    if output_bin_counts is not None:
        np.add.at(output_bin_counts, (owners, tokens), 1)

    num_computed_tokens[slots] -= num_rejected[rows]
    if query_start_loc is not None:
        num_computed_tokens[slots] += query_start_loc[rows + 1] - query_start_loc[rows]


@replaces("input_batch:post_update_num_computed_tokens")
@on_arrays
def post_update_num_computed_tokens(
    idx_mapping: Array, num_computed_tokens: Array, query_start_loc: Array
) -> None:
    num_computed_tokens[idx_mapping] += _lengths(query_start_loc, len(idx_mapping))


@replaces("sample.prompt_logprob:get_prompt_logprobs_token_ids")
@on_arrays
def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Array,
    idx_mapping: Array,
    num_computed_tokens: Array,
    all_token_ids: Array,
) -> torch.Tensor:
    """The token that follows each input token. vLLM drops the one after a prompt's last."""
    rows, offsets = spread(_lengths(query_start_loc, len(idx_mapping)))
    slots = idx_mapping[rows]
    places = np.minimum(num_computed_tokens[slots] + offsets + 1, all_token_ids.shape[1] - 1)
    following = np.zeros(num_tokens, np.int64)
    following[: len(rows)] = all_token_ids[slots, places]
    return torch.from_numpy(following)
