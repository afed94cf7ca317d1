"""Mamba2's recurrences in torch, under the signatures of vLLM's compiled CPU operators.

They take a prompt one token at a time: right, but not fast.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from p2p.errors import P2PError


def split_prompts_at_blocks() -> None:
    """Has the scheduler end a step where the prefix cache needs a state.

    On a GPU the scan hands out states from the middle of a prompt. vLLM's CPU scan does not.
    """
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    MambaMixer2.get_cache_checkpoint_alignment = lambda _layer: None


def convolve_step(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    query_starts: Tensor | None,
    padding_slot: int,
) -> Tensor:
    """One token of the causal convolution for each request; `states` is [slot, channel, past]."""
    slots, past = _one_slot_each(slots, x), weight.shape[1] - 1
    window = torch.cat([states[slots, :, :past], x[..., None].to(states.dtype)], dim=-1)
    states[slots, :, :past] = window[..., 1:]
    out = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (silu(out) if activation else out).to(x.dtype)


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
    """One token of the selective scan for each request; `states` is [slot, head, channel, n]."""
    dt = dt.float() + (0 if dt_bias is None else dt_bias)
    state = states[_one_slot_each(slots, x)].float()
    out.copy_(_advance(state, x, softplus(dt) if dt_softplus else dt, a, b, c, d, z))
    states[_one_slot_each(slots if new_slots is None else new_slots, x)] = state.to(states.dtype)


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
) -> None:
    """The selective scan over each request's tokens, from and into its row of `states`."""
    a, d = a[:, None, None], None if d is None else d.view(len(a), -1)
    for state, (start, end) in zip(states, pairwise(query_starts.tolist()), strict=True):
        for t in range(start, end):
            gate = None if z is None else z[t]
            out[t] = _advance(state, x[t], dt[t, :, None], a, b[t], c[t], d, gate)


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


def _one_slot_each(slots: Tensor, x: Tensor) -> Tensor:
    if slots.numel() != len(x):
        raise P2PError("speculative decoding with Mamba layers needs a GPU.")
    return slots.flatten().long()
