"""vLLM's attention backend interface, over the paged attention kernel."""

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

from p2p.engine.cpu.native.attention import SHEET, attend, write_cache
from p2p.engine.cpu.native.jit import LIKE
from p2p.engine.cpu.native.threads import threads_for
from p2p.errors import P2PError

_NO_WINDOW = 1 << 30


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


@dataclass
class Batch:
    """What the layers of one KV cache group need to know about a step."""

    slots: np.ndarray
    block_table: np.ndarray
    query_starts: np.ndarray
    lengths: np.ndarray

    def __post_init__(self) -> None:
        self.longest = int(self.lengths.max(initial=0))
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
            raise P2PError("a model with an encoder needs a GPU.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._window = sliding_window or _NO_WINDOW
        self._cap = float(logits_soft_cap or 0)
        self._slopes = np.zeros(num_heads, np.float32)
        if alibi_slopes is not None:
            self._slopes[:] = alibi_slopes
        self._no_sinks = np.full(num_heads, -np.inf, np.float32)
        self._owns_cache = kv_sharing_target_layer_name is None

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
        if kv_cache.shape[3] != 2 * self.head_size:
            raise P2PError("a model whose keys and values differ in size needs a GPU.")
        like = LIKE[dtype]
        cache = (kv_cache.data_ptr(), *kv_cache.stride()[:2], kv_cache.shape[2])
        cache += (self.num_kv_heads, self.head_size)
        if self._owns_cache and key is not None and value is not None:
            key, value = _dense_rows(key, dtype), _dense_rows(value, dtype)
            rows = key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0)
            write_cache(like, cache, batch.slots, *rows)

        query = _dense_rows(query, dtype)
        result = output if output.dtype == dtype else torch.empty_like(output, dtype=dtype)
        work = 4 * batch.pairs * self.num_heads * self.head_size
        attend(
            threads_for(work),
            like,
            cache,
            batch.block_table,
            batch.query_starts,
            batch.lengths,
            batch.longest,
            query.data_ptr(),
            query.stride(0),
            result.data_ptr(),
            self.scale,
            self._window,
            self._cap,
            self._slopes,
            self._no_sinks if self.sinks is None else self.sinks.detach().float().numpy(),
        )
        return output if result is output else output.copy_(result)


def _dense_rows(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` in `dtype`, with no gaps inside a token's row."""
    strides = x.stride()
    if x.dtype == dtype and strides[-1] == 1 and (len(strides) == 2 or strides[1] == x.shape[2]):
        return x
    return x.to(dtype).contiguous()
