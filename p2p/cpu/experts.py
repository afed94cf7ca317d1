"""Mixture-of-experts layers in torch, under the signatures of vLLM's compiled CPU operators."""

import torch
from torch.nn.functional import gelu, linear, silu


def keep_unpacked(weight: torch.Tensor, isa: str) -> torch.Tensor:
    return weight.data


def run_experts(
    out: torch.Tensor,
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    weights: torch.Tensor,
    chosen: torch.Tensor,
    activation: str,
    isa: str,
    is_input_weighted: bool = False,
) -> None:
    """Writes to `out` each token's weighted sum over the experts that were chosen for it."""
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        hidden = linear(x[tokens], gate_up[expert], _row(gate_up_bias, expert))
        result = linear(
            _activate(hidden, activation), down[expert], _row(down_bias, expert)
        ).float()
        mixed.index_add_(
            0, tokens, result if is_input_weighted else result * weights[tokens, ranks, None]
        )
    out.copy_(mixed)


def _row(bias: torch.Tensor | None, expert: int) -> torch.Tensor | None:
    return None if bias is None else bias[expert]


def _activate(hidden: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "swigluoai":
        gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = hidden.chunk(2, dim=-1)
    if activation == "silu":
        return silu(gate) * up
    return gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation]) * up
