"""Mamba2's recurrences in torch, under the signatures of vLLM's compiled CPU operators.

They take a prompt one token at a time: right, but not fast.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def convolve_step(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    query_start_loc: Tensor | None = None,
    padding_slot: int | None = None,
    *,
    num_accepted_tokens: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """The causal convolution of each request's token and drafts; `states` is [slot, channel, past].

    A state keeps the inputs of all drafts, so the next step starts after those that were accepted.
    """
    slots, past = conv_state_indices.view(len(conv_state_indices), -1)[:, 0], weight.shape[1] - 1
    first = _last_accepted(num_accepted_tokens, slots)[:, None, None]
    window = states[slots].take_along_dim(first + torch.arange(past), dim=-1)
    states[slots, :, : past - 1] = window[..., 1:]
    out = torch.empty_like(x)
    for place, rows, tokens in _places(query_start_loc, len(slots)):
        latest = x[tokens].to(states.dtype)
        inputs = torch.cat([window[rows], latest[..., None]], dim=-1)
        window[rows], states[slots[rows], :, past - 1 + place] = inputs[..., 1:], latest
        mixed = (inputs.float() * weight).sum(-1) + (0 if bias is None else bias)
        out[tokens] = (silu(mixed) if activation else mixed).to(x.dtype)
    return out


def scan_step(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    slots: Tensor,
    new_slots: Tensor | None,
    padding_slot: int,
    out: Tensor,
    accepted: Tensor | None,
    query_starts: Tensor | None,
) -> None:
    """The selective scan of each request's token and drafts; `states` is [slot, head, channel, n].

    The state after each has a slot of its own, and the next step starts from the last accepted.
    """
    dt = dt.float() + (0 if dt_bias is None else dt_bias)
    dt = softplus(dt) if dt_softplus else dt
    slots = slots.view(len(slots), -1)
    new_slots = slots if new_slots is None else new_slots.view(len(slots), -1)
    current = states[slots[torch.arange(len(slots)), _last_accepted(accepted, slots)]].float()
    for place, rows, t in _places(query_starts, len(slots)):
        state, gate = current[rows], None if z is None else z[t]
        out[t] = _advance(state, x[t], dt[t], a, b[t], c[t], d, gate).to(out.dtype)
        current[rows], states[new_slots[rows, place]] = state, state.to(states.dtype)


def scan_prompts(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    query_starts: Tensor,
    chunk_states: Tensor | None = None,
    chunk_starts: Tensor | None = None,
) -> None:
    """The selective scan over each request's tokens, from and into its row of `states`.

    The prefix cache asks for the state at the end of each chunk too.
    """
    ends = [] if chunk_starts is None or chunk_states is None else chunk_starts[1:].tolist()
    chunk_ending_at = {end: chunk for chunk, end in reversed(list(enumerate(ends)))}
    a, d = a[:, None, None], None if d is None else d.view(len(a), -1)
    for state, (start, end) in zip(states, pairwise(query_starts.tolist()), strict=True):
        for t in range(start, end):
            gate = None if z is None else z[t]
            out[t] = _advance(state, x[t], dt[t, :, None], a, b[t], c[t], d, gate)
            if chunk_states is not None and t + 1 in chunk_ending_at:
                chunk_states[chunk_ending_at[t + 1]] = state


def _advance(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
) -> Tensor:
    """Moves the float32 `state` on by one token, in place, and returns that token's output."""
    heads_per_group = x.shape[-2] // b.shape[-2]
    b, c = (v.repeat_interleave(heads_per_group, dim=-2).unsqueeze(-2) for v in (b, c))
    state.mul_(torch.exp(dt[..., None] * a)).add_((dt * x)[..., None] * b)
    y = (state * c).sum(-1) + (0 if d is None else d * x)
    return y if z is None else y * silu(z)


def _last_accepted(accepted: Tensor | None, slots: Tensor) -> Tensor:
    return torch.zeros(len(slots), dtype=torch.int64) if accepted is None else accepted.long() - 1


def _places(query_starts: Tensor | None, requests: int) -> Iterator[tuple[int, Any, Any]]:
    """Each place in a request's tokens, the requests that reach it, and their tokens there."""
    if query_starts is None:
        yield 0, slice(None), slice(None)
        return
    lengths = query_starts.diff()[:requests]
    for place in range(int(lengths.max())):
        [rows] = torch.where(lengths > place)
        yield place, rows, query_starts[rows] + place
