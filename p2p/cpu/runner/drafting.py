"""Builds the inputs of a drafter's passes: a draft model's, or an EAGLE or MTP head's.

The first pass covers the tokens that the target has just run; each later one, a token a request.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from p2p.cpu.native.jit import LIKE
from p2p.cpu.runner.registry import on_arrays, replaces, replaces_kernel, spread
from p2p.cpu.runner.sampling import pick_best

_MODEL = "spec_decode.standalone_ar.speculator"
_HEAD = "spec_decode.target_dependent_ar.speculator"


def _fill(buffer: Array, values: Array, padding: int) -> None:
    buffer[: len(values)] = values
    buffer[len(values) :] = padding


@replaces_kernel(f"{_MODEL}:_prepare_prefill_inputs_kernel")
@on_arrays
def start_model(
    grid: tuple[int],
    target_tokens: Array,
    target_positions: Array,
    last_sampled: Array,
    slots: Array,
    tokens: Array,
    positions: Array,
    last_indices: Array,
    starts: Array,
    lengths: Array,
    target_starts: Array,
    target_lengths: Array,
    rejected: Array,
    max_requests: int,
    longest: int,
    **constants: Any,
) -> None:
    """A request's run is one longer than the target's: accepted tokens, the sampled one, zeros."""
    (count,) = grid
    firsts, sizes = target_starts[:count], np.diff(target_starts[: count + 1])
    kept = sizes - rejected[:count]
    _fill(starts, firsts + np.arange(count), target_starts[count] + count)
    _fill(lengths, np.minimum(target_lengths[:count] + 1, longest), 0)
    _fill(last_indices, starts[:count] + kept, 0)

    rows, offsets = spread(sizes + 1)
    positions[: len(rows)] = np.minimum(target_positions[firsts][rows] + offsets, longest - 1)
    places = np.flatnonzero(offsets < kept[rows])
    tokens[: len(rows)] = 0
    tokens[places] = target_tokens[places - rows[places]]
    tokens[last_indices[:count]] = last_sampled.reshape(-1)[slots[:count]]


@replaces_kernel(f"{_HEAD}:_prepare_prefill_inputs_kernel")
@on_arrays
def start_head(
    grid: tuple[int],
    last_indices: Array,
    step: Array,
    tokens: Array,
    positions: Array,
    starts: Array,
    lengths: Array,
    target_tokens: Array,
    target_positions: Array,
    slots: Array,
    last_sampled: Array,
    next_prefill_tokens: Array,
    sampled: Array,
    rejected: Array,
    target_starts: Array,
    target_lengths: Array,
    *unused: Any,
    **constants: Any,
) -> None:
    """A head pairs each hidden state with the token that follows it."""
    (count,) = grid
    firsts, slots = target_starts[:count], slots[:count]
    kept = np.diff(target_starts[: count + 1]) - rejected[:count]
    step[...] = 0
    _fill(starts, firsts, target_starts[count])
    _fill(lengths, target_lengths[:count], 0)
    _fill(last_indices, firsts + kept - 1, 0)

    rows, offsets = spread(kept)
    places = firsts[rows] + offsets
    positions[places] = target_positions[places]
    followers = places[offsets > 0]
    tokens[followers - 1] = target_tokens[followers]
    tokens[last_indices[:count]] = np.where(
        sampled[:count] > 0, last_sampled.reshape(-1)[slots], next_prefill_tokens.reshape(-1)[slots]
    )


def _advance(positions: Array, lengths: Array, count: int, longest: int) -> None:
    positions[:count] = np.minimum(positions[:count] + 1, longest - 1)
    lengths[:count] = np.minimum(lengths[:count] + 1, longest)


@replaces_kernel(f"{_HEAD}:_prepare_decode_inputs_kernel")
@on_arrays
def start_head_decodes(
    grid: tuple[int],
    drafts: Array,
    drafts_stride: int,
    target_lengths: Array,
    rejected: Array,
    tokens: Array,
    positions: Array,
    noise_positions: Array,
    starts: Array,
    lengths: Array,
    longest: int,
    *unused: Any,
    **constants: Any,
) -> None:
    count = grid[0] - 1
    _fill(starts, np.arange(count), count)
    _fill(lengths, target_lengths[:count] - rejected[:count], 0)
    tokens[:count] = drafts[:count]
    noise_positions[:count] += 1
    if constants["ADVANCE_DRAFT_POSITIONS"]:
        _advance(positions, lengths, count, longest)


@replaces_kernel(f"{_HEAD}:_update_draft_inputs_kernel")
def continue_head(
    grid: tuple[int],
    drafts: torch.Tensor,
    drafts_stride: int,
    next_states: torch.Tensor,
    next_states_stride: int,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    noise_positions: torch.Tensor,
    lengths: torch.Tensor,
    drafted: torch.Tensor,
    step: torch.Tensor,
    states: torch.Tensor,
    states_stride: int,
    width: int,
    longest: torch.Tensor,
    steps: int,
    **constants: Any,
) -> None:
    """Records a pass's drafts and, unless it was the last, makes them the next one's input."""
    (count,), column, picked = grid, int(step), drafted.numpy()[: grid[0]]
    drafts.numpy()[:count, column] = picked
    if column >= steps - 1:
        return
    tokens.numpy()[:count] = picked
    noise_positions.numpy()[:count] += 1
    next_states[:count, :width] = states[:count]
    if constants["ADVANCE_DRAFT_POSITIONS"]:
        _advance(positions.numpy(), lengths.numpy(), count, int(longest))


@replaces("sample.greedy_argmax:greedy_argmax")
def greedy_argmax(logits: torch.Tensor) -> Any:
    if logits.ndim != 2 or logits.dtype not in LIKE:
        return NotImplemented
    return torch.from_numpy(pick_best(logits))
