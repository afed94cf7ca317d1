"""Attention over the paged KV cache."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout


class PagedBackend(AttentionBackend):
    supported_dtypes = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return BatchBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        return common_attn_metadata


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        kv_cache_dtype,
        *args,
        **kwargs,
    ):
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.window, self.kv_cache_dtype = (
            num_kv_heads,
            sliding_window,
            kv_cache_dtype,
        )

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **unused):
        m = attn_metadata
        if m is None:
            return output.zero_()
        size, n = kv_cache.shape[2], m.num_actual_tokens
        slots = m.slot_mapping[:n]
        kv_cache[slots // size, :, slots % size] = torch.cat([key[:n], value[:n]], -1)
        starts = m.query_start_loc.tolist()
        for row, length in enumerate(m.seq_lens[: m.num_reqs].tolist()):
            a, b = starts[row : row + 2]
            at = torch.arange(length - (b - a), length)[:, None]
            seen = torch.arange(max(0, length - (b - a) - (self.window or length) + 1), length)
            k, v = (
                kv_cache[m.block_table_tensor[row, seen // size], :, seen % size]
                .transpose(0, 1)
                .chunk(2, -1)
            )
            mask = (seen <= at) & (seen > at - (self.window or length))
            output[a:b] = torch.nn.functional.scaled_dot_product_attention(
                query[a:b].transpose(0, 1)[None],
                k[None],
                v[None],
                mask,
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output
