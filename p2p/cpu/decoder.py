"""Runs each stretch of Llama or Qwen2 layers as one kernel, with the same bits as layer by layer.

A layer's weights flush the processor's caches, so the Python between two kernels runs cold: for a
small model it takes as long as the weights of a one-token step do.
"""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.utils import PPMissingLayer

from p2p.cpu.attention import Batch, PagedAttention, likes_of
from p2p.cpu.layers import is_plain_linear
from p2p.cpu.linear import OwnProduct
from p2p.cpu.native.decoder import run_layers
from p2p.cpu.native.threads import threads_for

# Transformers' models that call their layers in order, and whose layers do what the kernel does.
_MODELS = (
    "transformers.models.llama.modeling_llama.LlamaModel",
    "transformers.models.qwen2.modeling_qwen2.Qwen2Model",
)
_PRODUCTS = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")


def fuse_layers(model: torch.nn.Module) -> None:
    """The first layer of a stretch does the work of all, and the rest pass its result on."""
    decoder: Any = getattr(model, "model", None)
    kind = f"{type(decoder).__module__}.{type(decoder).__name__}"
    if type(model).__name__ != "TransformersForCausalLM" or kind not in _MODELS:
        return
    for first, *rest in _stretches(decoder.layers):
        first.forward = Stretch([first, *rest])
        for layer in rest:
            layer.forward = _pass_on
    working = [
        layer
        for layer in decoder.layers
        if layer._forward_hooks
        or layer._forward_pre_hooks
        or not (layer.forward is _pass_on or isinstance(layer, PPMissingLayer))
    ]
    # Other kinds of rotation change with the longest position in a step.
    is_fixed = decoder.rotary_emb.rope_type in ("default", "linear", "llama3", "yarn")
    rotary = _Angles(decoder.rotary_emb) if is_fixed else decoder.rotary_emb
    decoder.forward = partial(_forward, decoder, rotary, working)


class _Angles:
    """The cosines and sines of each position, worked out once."""

    def __init__(self, rotary: Any) -> None:
        self._rotary, self._table = rotary, torch.empty(2, 0)

    def __call__(self, x: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if (last := int(positions.numpy().max())) >= self._table.shape[1]:
            self._table = torch.cat(self._rotary(x, torch.arange(2 ** last.bit_length())[None]))
        return self._table[:, positions].unbind()


def _forward(
    decoder: Any,
    rotary: Any,
    layers: list[Any],
    input_ids: Any,
    inputs_embeds: Any,
    position_ids: Any,
    **_: Any,
) -> tuple[torch.Tensor]:
    """Transformers' own also visits every idle layer, and prepares masks that vLLM ignores."""
    x = decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    angles = rotary(x, position_ids)
    for layer in layers:
        x = layer(x, position_embeddings=angles, attention_mask=None)
    return (decoder.norm(x),)


def _pass_on(hidden_states: torch.Tensor, **unused: Any) -> torch.Tensor:
    return hidden_states


def _stretches(layers: Any) -> Iterator[list[Any]]:
    """Alike neighbours. A hook, such as EAGLE3's on a layer's output, must see the true states."""
    for shape, alike in groupby(layers, _shape):
        stretch: list[Any] = []
        for layer in alike if shape else ():
            if stretch and (stretch[-1]._forward_hooks or layer._forward_pre_hooks):
                yield stretch
                stretch = []
            stretch.append(layer)
        if stretch:
            yield stretch


def _shape(layer: Any) -> tuple[Any, ...] | None:
    """What the layers of a stretch have in common, or None if the kernel cannot run this one."""
    parts = dict(layer.named_modules())
    products: list[Any] = [parts.get(name) for name in _PRODUCTS]
    norms = parts.get("input_layernorm"), parts.get("post_attention_layernorm")
    attention = getattr(parts.get("self_attn.attn"), "impl", None)
    if not (
        all(is_plain_linear(p) and isinstance(p.cpu_linear, OwnProduct) for p in products)
        and len({p.cpu_linear.code is None for p in products}) == 1
        and all(isinstance(norm, RMSNorm) for norm in norms)
        and type(parts.get("mlp.act_fn.act", parts.get("mlp.act_fn"))) is SiluAndMul
        and isinstance(attention, PagedAttention)
        and attention.is_plain
        and len({weight.dtype for weight in layer.parameters() if weight.numel()}) == 1
        and not any(p._forward_hooks or p._forward_pre_hooks for p in list(parts.values())[1:])
    ):
        return None
    sizes = [(p.cpu_linear.inputs, p.cpu_linear.outputs, p.cpu_linear.code) for p in products]
    return *sizes, attention.rule[:3], layer.input_layernorm.variance_epsilon


class Stretch:
    def __init__(self, layers: list[Any]) -> None:
        self._forwards = [layer.forward for layer in layers]
        self._attentions = [layer.self_attn.attn for layer in layers]
        self._names = [attention.layer_name for attention in self._attentions]
        self._addresses = np.array([_addresses(layer) for layer in layers], np.int64)
        self._first_cache = None
        qkv, output, gate_up, down = (layers[0].get_submodule(p).cpu_linear for p in _PRODUCTS)
        self._codes = qkv.code, output.code, gate_up.code, down.code
        self._dtype, self._width, self._inner = qkv.dtype, qkv.inputs, down.inputs
        self._room = qkv.inputs, max(qkv.outputs, gate_up.outputs), max(output.inputs, down.inputs)
        self._epsilon = float(layers[0].input_layernorm.variance_epsilon)

    def __call__(self, hidden_states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        batches = get_forward_context().attn_metadata
        cos, sin = (table.contiguous() for table in kwargs["position_embeddings"])
        if type(batches) is not dict or not self._fits(hidden_states, cos, sin):
            for forward in self._forwards:
                hidden_states = forward(hidden_states, **kwargs)
            return hidden_states
        if self._first_cache is not self._attentions[0].kv_cache:
            self._first_cache = self._attentions[0].kv_cache
            self._addresses[:, 0] = [layer.kv_cache.data_ptr() for layer in self._attentions]
        x, start = hidden_states.clone(memory_format=torch.contiguous_format), 0
        # Layers in different KV cache groups have different block tables.
        for batch, names in groupby(self._names, batches.__getitem__):
            stop = start + len(list(names))
            self.run(x, cos, sin, batch, start, stop)
            start = stop
        return x

    def _fits(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
        """The kernel takes bare addresses, and checks nothing."""
        attention = self._attentions[0]
        return (
            x.dtype == cos.dtype == sin.dtype == attention.kv_cache.dtype == self._dtype
            and cos.shape == sin.shape == (*x.shape[:-1], attention.impl.head_size)
            and x.shape[-1] == self._width
        )

    def run(self, x: torch.Tensor, cos: Any, sin: Any, batch: Batch, start: int, stop: int) -> None:
        rows, attention = x.numel() // self._width, self._attentions[start]
        impl = attention.impl
        room = [torch.empty(rows, width, dtype=self._dtype) for width in self._room]
        run_layers(
            (threads_for(max(rows, 8) * self._width * self._inner), impl.threads(batch)),
            likes_of(self._dtype, impl.head_size),
            self._addresses[start:stop],
            self._codes,
            (rows, self._width, self._inner),
            self._epsilon,
            impl.locate(attention.kv_cache),
            batch.slots,
            batch.requests,
            impl.rule,
            (cos.data_ptr(), sin.data_ptr()),
            tuple(buffer.data_ptr() for buffer in (x, *room)),
        )


def _addresses(layer: Any) -> list[int]:
    """A row of `run_layers`' table. The cache comes later."""
    tensors = [None, layer.input_layernorm.weight, layer.post_attention_layernorm.weight]
    for product in map(layer.get_submodule, _PRODUCTS):
        tensors += product.cpu_linear.panels, product.bias
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
