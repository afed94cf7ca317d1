"""Verifies drafted tokens by standard rejection sampling, for drafts that come with no logits."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from p2p.cpu.runner.registry import on_arrays, replaces, replaces_kernel, spread
from p2p.cpu.runner.sampling import compute_token_logprobs, pick_best, pick_tokens

_LOW = np.uint64(0xFFFFFFFF)
_UNIT = np.float32(4.6566127342e-10)  # just under 2**-31, so that no draw reaches 1
_OTHER_METHODS = ("use_fp64", "use_block_verification", "fly_window_size")


def _uniform(seeds: Array, positions: Array) -> Array:
    """Philox4x32-10, keyed by the seed and counted by the position, as in Triton's `rand`."""
    key, counter = seeds.astype(np.uint64), positions.astype(np.uint64)
    k0: Array
    k1: Array
    k0, k1 = key & _LOW, key >> 32
    zero = np.zeros_like(counter)
    words: tuple[Array, ...] = counter & _LOW, counter >> 32, zero, zero
    for _ in range(10):
        a, b, c, d = words
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        words = right >> 32 ^ b ^ k0, right & _LOW, left >> 32 ^ d ^ k1, left & _LOW
        k0, k1 = k0 + 0x9E3779B9 & _LOW, k1 + 0xBB67AE85 & _LOW
    signed = words[0].astype(np.int32)
    return np.maximum(np.where(signed < 0, ~signed, signed), 1).astype(np.float32) * _UNIT


@replaces("spec_decode.rejection_sampler_utils:rejection_sample")
def rejection_sample(
    logits: Tensor,
    draft_logits: Any,
    inputs: Tensor,
    logit_starts: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    drafts_before: Tensor,
    temperature: Tensor,
    seed: Tensor,
    max_drafts: int,
    synthetic_conditional_rates: Tensor | None = None,
    **options: Any,
) -> Any:
    """Each row's logits judge the next row's input; a negative input is no draft."""
    extras = draft_logits, synthetic_conditional_rates, options.get("contexts")
    if any(extra is not None for extra in extras) or any(map(options.get, _OTHER_METHODS)):
        return NotImplemented
    starts, slots, positions = logit_starts.numpy(), expanded_idx_mapping.numpy(), pos.numpy()
    is_random, seeds = temperature.numpy()[slots] != 0, seed.numpy()[slots]
    drafts = np.roll(inputs.numpy(), -1).astype(np.int64)
    drafts[starts[1:] - 1] = -1

    is_accepted = pick_best(logits) == drafts
    if len(rows := np.flatnonzero(is_random & (drafts >= 0))):
        logprobs = compute_token_logprobs(logits[rows], torch.from_numpy(drafts[rows, None]))
        is_accepted[rows] = logprobs.numpy()[:, 0] > np.log(_uniform(seeds[rows], positions[rows]))

    refusals = np.flatnonzero(~is_accepted)
    ends = refusals[np.searchsorted(refusals, starts[:-1])]
    remaining = logits[ends]
    refused = np.flatnonzero(drafts[ends] >= 0)
    remaining[refused, drafts[ends[refused]]] = -np.inf
    drafts[ends] = pick_tokens(remaining, is_random[ends], seeds[ends], positions[ends])

    counts = (ends - starts[:-1] + 1).astype(np.int32)
    requests, offsets = spread(counts)
    sampled = np.zeros((len(counts), max_drafts + 1), np.int64)
    sampled[requests, offsets] = drafts[starts[requests] + offsets]
    return torch.from_numpy(sampled), torch.from_numpy(counts)


@replaces_kernel("spec_decode.rejection_sampler:_gather_draft_sampled_kernel")
@on_arrays
def gather_drafts(
    grid: Any,
    drafts: Array,
    draft_positions: Array,
    input_ids: Array,
    positions: Array,
    indices: Array,
    slots: Array,
    drafts_before: Array,
    prefill_lengths: Array,
    *unused: Any,
    **constants: Any,
) -> None:
    draft_positions[:] = positions[indices]
    is_padding = (drafts_before > 0) & (draft_positions - drafts_before < prefill_lengths[slots])
    drafts[:] = np.where(is_padding, -1, input_ids[indices])


@replaces_kernel("spec_decode.rejection_sampler:_flatten_sampled_kernel")
@on_arrays
def flatten_sampled(
    grid: Any,
    flat: Array,
    sampled: Array,
    stride: int,
    counts: Array,
    starts: Array,
    **constants: Any,
) -> None:
    requests, offsets = spread(counts)
    flat[starts[requests] + offsets] = sampled[requests, offsets]
