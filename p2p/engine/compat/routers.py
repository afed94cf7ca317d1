"""Breaks the near-ties of routers otherwise, as another device's rounding would."""

import itertools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter

_SIZES = (0.01, 0.02, 0.04, 0.08)  # of the noise, against the spread of a token's logits


class Nudges:
    """Takes over every router of this process. A seed gives a token the same noise each time."""

    def __init__(self, first_layer: int) -> None:
        self._first_layer, self._seeds = first_layer, torch.zeros(0)
        self._layers = itertools.count(first_layer)
        self._select = FusedMoERouter.select_experts
        FusedMoERouter.select_experts = lambda router, **given: self._choose(router, given)

    def before_step(self, seeds: torch.Tensor) -> None:
        """For its first tokens. 0 leaves one alone."""
        self._seeds, self._layers = seeds, itertools.count(self._first_layer)

    def _choose(self, router: Any, given: dict[str, Any]) -> Any:
        weights, experts = self._select(router, **given)
        if not self._seeds.any():
            return weights, experts
        layer, logits = next(self._layers), given["router_logits"].clone()
        first = logits[: len(self._seeds)]
        spread = first.std(1, keepdim=True)
        for seed in filter(None, self._seeds.unique().tolist()):
            seeded = torch.Generator().manual_seed(seed << 16 | layer)
            noise = torch.randn(first.shape, generator=seeded) * _SIZES[seed % len(_SIZES)]
            first += noise * spread * (self._seeds == seed)[:, None]
        other_weights, others = self._select(router, **given | {"router_logits": logits})
        is_same = (others.sort().values == experts.sort().values).all(1, keepdim=True)
        return weights.where(is_same, other_weights), experts.where(is_same, others)
