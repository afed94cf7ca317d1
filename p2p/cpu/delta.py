"""Gated delta layers, as in Qwen3-Next: a short convolution, and then a recurrence."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import register_cpu_gdn_attention_ops
from vllm.utils.torch_utils import _resolve_layer_name

from p2p.cpu.native.delta import scan
from p2p.cpu.native.jit import LIKE
from p2p.cpu.native.threads import threads_for
from p2p.cpu.runner.registry import spread


@dataclass
class Runs:
    """Some of a step's requests, and where their states are."""

    tokens: Any  # their places in the step
    starts: np.ndarray
    homes: np.ndarray  # the slot of each one's inputs to the convolution
    skipped: np.ndarray  # how many of those were for drafts that have since been accepted
    sources: np.ndarray  # the slot of its recurrent state, or -1 for a new request
    targets: np.ndarray  # for each token, the slot that keeps the state after it, or -1
    are_drafts: bool = False


def _plain_runs(step: Any) -> Runs:
    count = step.num_decodes + step.num_prefills
    starts = step.non_spec_query_start_loc[: count + 1].long().numpy()
    homes = step.non_spec_state_indices_tensor[:count].long().numpy()
    is_known = True if step.has_initial_state is None else step.has_initial_state[:count].numpy()
    targets = np.full(starts[-1], -1)
    targets[starts[1:] - 1] = homes
    if (checkpoint := step.checkpoint) is not None:  # The prefix cache wants a state on the way.
        offsets, slots = (
            np.array(checkpoint.offsets[:count]),
            checkpoint.state_indices[:count].numpy(),
        )
        wanted = (offsets > 0) & (slots > 0)
        targets[(starts[:-1] + offsets - 1)[wanted]] = slots[wanted]
    tokens = step.non_spec_token_indx if step.num_spec_decodes else slice(int(starts[-1]))
    return Runs(tokens, starts, homes, np.zeros_like(homes), np.where(is_known, homes, -1), targets)


def _drafted_runs(step: Any) -> Runs:
    """The state after each draft has a slot, and the next step starts from the last accepted."""
    count = step.num_spec_decodes
    starts = step.spec_query_start_loc[: count + 1].long().numpy()
    slots = step.spec_state_indices_tensor[:count].long().numpy()
    skipped = step.num_accepted_tokens[:count].long().numpy() - 1
    is_alone = not step.num_decodes + step.num_prefills
    tokens = slice(int(starts[-1])) if is_alone else step.spec_token_indx
    sources, targets = slots[np.arange(count), skipped], slots[spread(np.diff(starts))]
    return Runs(tokens, starts, slots[:, 0], skipped, sources, targets, True)


def _convolve(layer: Any, x: Tensor, runs: Runs) -> Tensor:
    states = layer.kv_cache[0].transpose(1, 2) if is_conv_state_dim_first() else layer.kv_cache[0]
    weight = layer.conv1d.weight[:, 0].float()
    past, count = np.arange(weight.shape[1] - 1), len(runs.homes)
    owners, places = spread(np.diff(runs.starts))
    # Each request's earlier inputs and then its new ones, end to end.
    line, firsts = x.new_empty(len(x) + count * len(past), x.shape[1]), runs.starts[:-1]
    firsts = firsts + np.arange(count) * len(past)
    earlier = states[runs.homes[:, None], runs.skipped[:, None] + past].to(x.dtype)
    earlier[runs.sources < 0] = 0
    at = firsts[owners] + places
    line[firsts[:, None] + past], line[at + len(past)] = earlier, x
    if runs.are_drafts:  # Any of them may be the last to be accepted.
        kept, offsets = spread(np.diff(runs.starts) + len(past) - 1)
        states[runs.homes[kept], offsets] = line[firsts[kept] + offsets + 1].to(states.dtype)
    else:
        [ends] = np.nonzero(runs.targets >= 0)
        states[runs.targets[ends, None], past] = line[at[ends, None] + 1 + past].to(states.dtype)
    mixed = sum(line[at + i].float() * taps for i, taps in enumerate(weight.T))
    mixed = mixed if layer.conv1d.bias is None else mixed + layer.conv1d.bias
    return silu(mixed) if layer.activation in ("silu", "swish") else mixed


def _recur(layer: Any, x: Tensor, b: Tensor, a: Tensor, runs: Runs) -> Tensor:
    states = layer.kv_cache[1]
    _, heads, width, depth = states.shape
    both, values = x[:, : -heads * width], x[:, -heads * width :].unflatten(1, (heads, width))
    both = both.unflatten(1, (2, -1, depth))
    queries, keys = (both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)).unbind(1)
    decays = torch.exp(-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias))
    tokens = queries * depth**-0.5, keys, values, decays, b.float().sigmoid()
    out = torch.empty(values.shape, dtype=torch.float32)
    scan(
        threads_for(3 * values.numel() * depth),
        LIKE[states.dtype],
        (states.data_ptr(), states.stride(0)),
        tuple(map(np.ascontiguousarray, (runs.starts, runs.sources, runs.targets))),
        tuple(each.contiguous().numpy() for each in tokens),
        out.numpy(),
    )
    return out


def attend(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: Any) -> None:
    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    if context.attn_metadata is None:  # a dummy run
        return
    step = context.attn_metadata[layer.prefix]
    kinds = (
        (_plain_runs, step.num_decodes + step.num_prefills),
        (_drafted_runs, step.num_spec_decodes),
    )
    for runs in (find(step) for find, count in kinds if count):
        x = _convolve(layer, mixed_qkv[runs.tokens], runs)
        out = _recur(layer, x, b[runs.tokens], a[runs.tokens], runs)
        core_attn_out[runs.tokens] = out.to(core_attn_out.dtype)


register_cpu_gdn_attention_ops()  # It reads the signature, which the swap will hide.
SWAPS = {"vllm.model_executor.layers.mamba.ops.cpu.gdn_attention:cpu_gdn_attention_core": attend}
