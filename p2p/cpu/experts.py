"""Mixture-of-experts layers: a pair of products for each expert that a step's tokens chose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from p2p.cpu.linear import Product
from p2p.cpu.runner.registry import originals
from p2p.errors import P2PError

_BENDS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
    "relu2": lambda x: relu(x).square(),
}

_ROUTE = "vllm.model_executor.layers.fused_moe.router.cpu_router:CPURouter._compute_routing"


def _route(router: Any, *args: Any, **kwargs: Any) -> Any:
    """Unless experts come in groups, vLLM's softmax drops the router's bias and its scale."""
    is_plain = router.scoring_func == "softmax" and router.custom_routing_function is None
    if is_plain and not router.use_grouped_topk:
        router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1
    return originals[_ROUTE](router, *args, **kwargs)


SWAPS = {_ROUTE: _route}


class Experts(FusedMoEMethodBase):
    """Takes over from the method that loaded a layer's weights."""

    def __init__(self, layer: Any, products: list[tuple[Product, Product]]) -> None:
        super().__init__(layer.moe_config)
        self._products, self._activate = products, _activation(layer)
        self._biases = [getattr(layer, f"{name}_bias", None) for name in ("w13", "w2")]

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Any:
        """Each token's weighted sum over the experts that were chosen for it."""
        chosen, order = topk_ids.flatten().sort(stable=True)
        experts, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
        tokens, weights = order // topk_ids.shape[1], topk_weights.flatten()[order, None]
        weighs_input = layer.apply_router_weight_on_input
        rows = (x[tokens] * weights).to(x.dtype) if weighs_input else x[tokens]
        results = torch.cat(
            [
                self._run(expert, own)
                for expert, own in zip(experts, rows.split(counts), strict=True)
            ]
        ).float()
        mixed = torch.zeros_like(x, dtype=torch.float32)
        return mixed.index_add_(0, tokens, results if weighs_input else results * weights).to(
            x.dtype
        )

    def _run(self, expert: int, x: Tensor) -> Tensor:
        if expert < 0:  # padding
            return torch.zeros_like(x)
        up, down = self._products[expert]
        up_bias, down_bias = (None if bias is None else bias[expert] for bias in self._biases)
        return down(self._activate(up(x, None, up_bias)), None, down_bias)


def _activation(layer: Any) -> Callable[[Tensor], Tensor]:
    name, config = layer.activation.value, layer.moe_config
    limit, slope, shift = config.swiglu_limit, config.swiglu_alpha or 1, config.swiglu_beta or 0

    def clamped(halves: Any, limit: float, slope: float, shift: float) -> Tensor:
        gate, up = halves[0].clamp(max=limit), halves[1]
        return gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + shift)

    def stepped(gate: Tensor, up: Tensor) -> Tensor:
        return silu(gate).clamp(max=limit or 7) * up.clamp(-(limit or 7), limit or 7)

    if name == "swigluoai":
        return lambda x: clamped((x[:, ::2], x[:, 1::2]), 7, 1.702, 1)
    if name == "swiglustep":
        return lambda x: stepped(*x.chunk(2, dim=-1))
    if name in ("silu", "swigluoai_uninterleave") and limit is not None:
        return lambda x: clamped(x.chunk(2, dim=-1), limit, slope, shift)
    if (bend := _BENDS.get(name.removesuffix("_no_mul"))) is None:
        raise P2PError(f"experts with the activation {name} need a GPU.")
    if name.endswith("_no_mul"):
        return bend
    return lambda x: bend(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :]
