"""Attention for encoders, such as BERT: each token sees its whole text, and nothing is cached."""

from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from p2p.cpu.native.jit import LIKE
from p2p.errors import P2PError

_QUERIES_AT_ONCE = 512  # so that the bias of a long text stays small

Texts = list[tuple[int, int]]  # where each starts and stops among a step's tokens


class EncoderBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(LIKE)

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type:
        return EncoderAttention

    @staticmethod
    def get_builder_cls() -> type:
        return TextsBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return bool(attn_type == AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class TextsBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Texts:
        step = common_attn_metadata
        return list(pairwise(step.query_start_loc[: step.num_reqs + 1].tolist()))


class EncoderAttention(AttentionImpl):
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
        attn_type: str = AttentionType.ENCODER_ONLY,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if logits_soft_cap or sinks is not None:
            raise P2PError("an encoder whose attention has sinks or a soft cap needs a GPU.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._window, self._slopes = sliding_window, alibi_slopes

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Texts | None,
        output: torch.Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> torch.Tensor:
        """Takes [token, head, channel]."""
        if attn_metadata is None:  # a dummy run
            return output.zero_()
        queries, keys, values = (x.float().transpose(0, 1)[None] for x in (query, key, value))
        for start, stop in attn_metadata:
            text = slice(start, stop)
            for first in range(start, stop, _QUERIES_AT_ONCE):
                some = slice(first, min(first + _QUERIES_AT_ONCE, stop))
                output[some] = scaled_dot_product_attention(
                    queries[:, :, some],
                    keys[:, :, text],
                    values[:, :, text],
                    self._bias(some, text),
                    scale=self.scale,
                    enable_gqa=True,
                )[0].transpose(0, 1)
        return output

    def _bias(self, some: slice, text: slice) -> torch.Tensor | None:
        if self._window is None and self._slopes is None:
            return None
        rows, columns = (torch.arange(each.start, each.stop) for each in (some, text))
        apart = (rows[:, None] - columns).abs()
        slopes = torch.as_tensor([0] if self._slopes is None else self._slopes, dtype=torch.float32)
        bias = -slopes[None, :, None, None] * apart
        return bias.masked_fill(apart >= self._window, -torch.inf) if self._window else bias
