"""vLLM's attention backend interface, over the paged attention kernel."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from p2p.cpu.native.attention import SHEET, Cache, Likes, attend, write_cache
from p2p.cpu.native.jit import LIKE, has_feature
from p2p.cpu.native.threads import threads_for
from p2p.cpu.native.tiles import WIDTH
from p2p.errors import P2PError

_NO_WINDOW = 1 << 30


@functools.cache
def likes_of(dtype: torch.dtype, head_size: int) -> Likes:
    can_pair = head_size >= 8 and head_size % 2 == 0
    is_paired = can_pair and dtype == torch.bfloat16 and has_feature("avx512bf16")
    return LIKE[dtype], LIKE[dtype if is_paired else torch.float32]


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(LIKE)

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(SHEET)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


@dataclass(eq=False)
class Batch:
    """What the layers of one KV cache group need to know about a step."""

    slots: np.ndarray
    block_table: np.ndarray
    query_starts: np.ndarray
    lengths: np.ndarray

    def __post_init__(self) -> None:
        self.requests = self.block_table, self.query_starts, self.lengths
        self.pairs = int(np.diff(self.query_starts).astype(np.int64) @ self.lengths)


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        if step.causal is not True:
            raise P2PError("attention that is not causal needs a GPU.")
        return Batch(
            slots=step.slot_mapping.numpy()[: step.num_actual_tokens],
            block_table=np.ascontiguousarray(step.block_table_tensor.numpy()),
            query_starts=step.query_start_loc.numpy()[: step.num_reqs + 1],
            lengths=step.seq_lens.numpy()[: step.num_reqs],
        )


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise P2PError("a model with an encoder and a decoder needs a GPU.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        slopes, no_sinks = np.zeros(num_heads, np.float32), np.full(num_heads, -np.inf, np.float32)
        if alibi_slopes is not None:
            slopes[:] = alibi_slopes
        window, cap = sliding_window or _NO_WINDOW, float(logits_soft_cap or 0)
        self.rule = self.scale, window, cap, slopes, no_sinks
        self._owns_cache = kv_sharing_target_layer_name is None
        self.is_plain = self._owns_cache and sinks is None and alibi_slopes is None

    def locate(self, kv_cache: torch.Tensor) -> Cache:
        _, _, block_size, both = kv_cache.shape
        if both != 2 * self.head_size:
            raise P2PError("a model whose keys and values differ in size needs a GPU.")
        # The kernel reads a whole tile's width from the last value on, which must stay in the page.
        if block_size * self.head_size < WIDTH:
            raise P2PError(f"heads of {self.head_size} channels need a block_size of {WIDTH}.")
        block_stride, head_stride, *_ = kv_cache.stride()
        sizes = block_size, self.num_kv_heads, self.head_size
        return kv_cache.data_ptr(), block_stride, head_stride, *sizes

    def threads(self, batch: Batch) -> int:
        return threads_for(4 * batch.pairs * self.num_heads * self.head_size)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> torch.Tensor:
        """Takes a row for each token, with or without a dimension for the heads."""
        batch, dtype = attn_metadata, kv_cache.dtype
        if batch is None:  # a dummy run
            return output.zero_()
        likes, cache = likes_of(dtype, self.head_size), self.locate(kv_cache)
        if self._owns_cache and key is not None and value is not None:
            key, value = _dense_rows(key, dtype), _dense_rows(value, dtype)
            rows = key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0)
            write_cache(likes, cache, batch.slots, *rows)

        query = _dense_rows(query, dtype)
        result = output if output.dtype == dtype else torch.empty_like(output, dtype=dtype)
        rule = self.rule
        if self.sinks is not None:
            rule = *rule[:-1], self.sinks.detach().float().numpy()
        ends = query.data_ptr(), query.stride(0), result.data_ptr()
        attend(self.threads(batch), likes, cache, batch.requests, rule, *ends)
        return output if result is output else output.copy_(result)


def _dense_rows(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` in `dtype`, with no gaps inside a token's row."""
    strides = x.stride()
    if x.dtype == dtype and strides[-1] == 1 and (len(strides) == 2 or strides[1] == x.shape[2]):
        return x
    return x.to(dtype).contiguous()
