"""Picks tokens from logits, and reports their log-probabilities."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor
from vllm.v1.worker.gpu.sample.sampler import Sampler

from p2p.cpu.native.jit import LIKE
from p2p.cpu.native.sampling import pick
from p2p.cpu.runner.registry import on_arrays, replaces, replaces_kernel

# vLLM moves a drafter's positions by this much, so that its noise is not the verifier's.
_DRAFT_SHIFT = 1 << 30


def pick_tokens(logits: Tensor, divisors: Array, seeds: Array, positions: Array) -> Array:
    """One token for each row: sampled from `logits / divisor`, or the best if the divisor is 0."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    picked = np.empty(len(logits), np.int64)
    rows = logits.data_ptr(), logits.stride(0), logits.shape[1]
    noise = divisors.astype(np.float32), seeds.astype(np.int64), positions.astype(np.int64)
    pick(LIKE[logits.dtype], *rows, *noise, picked)
    return picked


def pick_best(logits: Tensor) -> Array:
    """Each row's first largest logit that is not NaN."""
    zeros = np.zeros(len(logits))
    return pick_tokens(logits, zeros, zeros, zeros)


@replaces("sample.gumbel:gumbel_sample")
def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    if logits_cache is not None or bias is not None or use_fp64:
        return NotImplemented
    slots = expanded_idx_mapping.numpy()[: len(logits)]
    temperatures = temperature.numpy()[slots] * (slots >= 0)
    divisors = temperatures if apply_temperature else temperatures != 0
    positions = pos.numpy() + is_drafting * _DRAFT_SHIFT
    return torch.from_numpy(pick_tokens(logits, divisors, seed.numpy()[slots], positions))


def divide_while_picking(sampler: Any) -> None:
    """Spares a step that needs only temperatures vLLM's float32 copy of all its logits."""
    general, states = sampler.sample, sampler.sampling_states

    def sample(
        logits: Tensor, rows: Tensor, _: Tensor, slots: Array, pos: Tensor, *rest: Any, **asked: Any
    ) -> Any:
        if any(asked.values()) or sampler.may_mask_logits[slots].any():
            return general(logits, rows, _, slots, pos, *rest, **asked)
        noise = states.temperature.gpu, states.seeds.gpu, pos
        return gumbel_sample(logits, rows, *noise, True, False), logits

    if type(sampler) is Sampler and not (sampler.use_fp64_gumbel or sampler.return_sampling_mask):
        sampler.sample = sample


@replaces("sample.logprob:compute_token_logprobs")
def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """A few rows at a time, since a prompt's logits are large enough without a float32 copy."""
    pieces = zip(logits.split(16), token_ids.long().split(16), strict=True)
    return torch.cat([rows.float().log_softmax(-1).gather(1, tokens) for rows, tokens in pieces])


@replaces_kernel("sample.logprob:_ranks_kernel")
def rank_tokens(
    grid: Any,
    ranks: Tensor,
    logits: Tensor,
    stride: int,
    tokens: Tensor,
    *unused: Any,
    **constants: Any,
) -> None:
    for row, token in enumerate(tokens.tolist()):
        values = logits[row].float().numpy()
        ranks[row] = np.count_nonzero(values >= values[token])


@replaces_kernel("sample.logprob:_fill_logprob_token_ids_kernel")
@on_arrays
def list_logprob_tokens(
    grid: Any,
    tokens: Array,
    tokens_stride: int,
    is_valid: Array,
    is_valid_stride: int,
    sampled: Array,
    best: Array,
    best_stride: int,
    slots: Array,
    num_named: Array,
    named: Array,
    named_stride: int,
    **constants: int,
) -> None:
    """The sampled token, then those that the request names or else the best."""
    for row, slot in enumerate(slots):
        count = num_named[slot] or constants["NUM_TOPK"]
        tokens[row, 0] = sampled[row]
        if count:
            tokens[row, 1 : count + 1] = (named[slot] if num_named[slot] else best[row])[:count]
        is_valid[row, : count + 1] = True


@replaces("metrics.logits:get_num_nans")
def count_nans(logits: Tensor) -> Tensor:
    """Every step asks. One NaN spoils the sum, which takes a twentieth of the time to count."""
    if not logits.sum().isnan():
        return torch.zeros(len(logits), dtype=torch.int32)
    return logits.isnan().sum(-1, dtype=torch.int32)
