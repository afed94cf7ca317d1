"""Latent attention (MLA), over a cache that holds each token's latent and nothing else.

The projections of keys and values are folded into the queries and the results. All heads then
read the same rows, so attention is two large products, which torch does well.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionImpl

from p2p.cpu.attention import Batch, PagedBackend

_MAX_SCORES = 1 << 22  # held at once


class LatentBackend(PagedBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return LatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True


class LatentAttention(AttentionImpl):
    is_sparse = False

    def __init__(self, scale: float, sliding_window: int | None, **_: Any) -> None:
        self.scale, self._window = scale, sliding_window or 1 << 30

    def forward(
        self, query: Tensor, latent: Tensor, cache: Tensor, batch: Batch, rank: int
    ) -> Tensor:
        """Takes [token, head, channel] and [token, channel]. The first `rank` are the values."""
        size, slots = cache.shape[1], torch.from_numpy(batch.slots)
        is_real = slots >= 0
        cache[slots[is_real] // size, slots[is_real] % size] = latent[is_real].to(cache.dtype)
        table, query = torch.from_numpy(batch.block_table), query.float() * self.scale
        out, heads = query.new_zeros(*query.shape[:2], rank), query.shape[1]
        spans = pairwise(batch.query_starts.tolist())
        for blocks, (start, stop), length in zip(
            table, spans, batch.lengths.tolist(), strict=False
        ):
            first = max(0, length - (stop - start) + 1 - self._window) // size
            rows = cache[blocks[first : -(-length // size)]].flatten(0, 1).float()
            at_once = max(1, _MAX_SCORES // (heads * max(len(rows), 1)))
            for top in range(start, stop, at_once):
                bottom = min(top + at_once, stop)
                seen = rows[: length - (stop - bottom) - first * size]
                scores = query[top:bottom] @ seen.T
                ages = torch.arange(len(seen) - (bottom - top), len(seen))[:, None, None]
                ages = ages - torch.arange(len(seen))
                scores.masked_fill_((ages < 0) | (ages >= self._window), -torch.inf)
                out[top:bottom] = scores.softmax(-1) @ seen[:, :rank]
        return out


def attend(layer: Any, query: Tensor, latent: Tensor, rotated: Tensor, **_: Any) -> Tensor:
    """Takes the place of `MLAAttention.forward`."""
    batches = get_forward_context().attn_metadata
    if batches is None:  # a dummy run
        return query.new_zeros(len(query), layer.num_heads * layer.v_head_dim)
    plain, turned = query.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], dim=-1)
    folded = torch.cat([_by_head(plain, layer.W_UK_T), turned], dim=-1)
    row = torch.cat([latent, rotated.flatten(1)], dim=-1)
    batch, rank = batches[layer.layer_name], layer.kv_lora_rank
    mixed = layer.impl.forward(folded, row, layer.kv_cache, batch, rank)
    return _by_head(mixed, layer.W_UV).flatten(1).to(query.dtype)


def _by_head(x: Tensor, weights: Tensor) -> Tensor:
    """In float32, as torch emulates 16-bit products slowly."""
    return torch.bmm(x.float().transpose(0, 1), weights.float()).transpose(0, 1)


SWAPS = {"vllm.model_executor.layers.attention.mla_attention:MLAAttention.forward": attend}
