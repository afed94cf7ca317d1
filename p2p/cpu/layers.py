"""Gives a loaded model's common layers a short path to a kernel.

Eager PyTorch spends longer on dispatch and on temporaries than these layers take to compute.
A layer that is not recognised, or that a subclass has changed, keeps vLLM's own forward.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from p2p.cpu.attention import PagedAttention
from p2p.cpu.native import elementwise
from p2p.cpu.native.jit import LIKE
from p2p.cpu.quantized import PackedLinear

Forward = Callable[..., Any]

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_ROTATION = "apply_rotary_pos_emb"


def speed_up(model: torch.nn.Module) -> None:
    for module in model.modules():
        if forward := _linear(module) or _attention(module) or _transformers_rotation(module):
            module.forward = forward
        elif forward := _norm(module) or _gate(module) or _rotation(module):
            module._forward_method = forward


def _inherits(module: Any, method: str, *bases: type) -> bool:
    return any(
        isinstance(module, base) and getattr(type(module), method) is getattr(base, method)
        for base in bases
    )


def is_plain_linear(layer: Any) -> bool:
    return (
        _inherits(layer, "forward", ColumnParallelLinear, RowParallelLinear, ReplicatedLinear)
        and type(layer.quant_method) in (UnquantizedLinearMethod, PackedLinear)
        and layer.tp_size == 1
        and not layer.skip_bias_add
    )


def _linear(layer: Any) -> Forward | None:
    if not is_plain_linear(layer):
        return None
    product, bias = layer.cpu_linear, layer.bias
    if product is torch.nn.functional.linear:
        return None
    if layer.return_bias:
        return lambda x: (product(x, None, bias), None)
    return lambda x: product(x, None, bias)


def _attention(layer: Any) -> Forward | None:
    if not (_inherits(layer, "forward", Attention) and isinstance(layer.impl, PagedAttention)):
        return None
    general, attend, name = layer.forward, layer.impl.forward, layer.layer_name

    def forward(query: torch.Tensor, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        batches = get_forward_context().attn_metadata
        if args or kwargs or query.ndim != 2 or type(batches) is not dict:
            return general(query, key, value, *args, **kwargs)
        output = torch.empty(*query.shape, dtype=query.dtype)
        return attend(layer, query, key, value, layer.kv_cache, batches[name], output)

    return forward


def _norm(layer: Any) -> Forward | None:
    if _inherits(layer, "forward_native", GemmaRMSNorm):
        offset = 1.0
    elif _inherits(layer, "forward_native", RMSNorm) and layer.variance_size_override is None:
        offset = 0.0
    else:
        return None
    weight, epsilon = layer.weight, float(layer.variance_epsilon)
    width, dtype = len(weight), weight.dtype
    if not width or dtype not in LIKE:
        return None

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        summed = (x if residual is None else x + residual).contiguous()
        if summed.dtype != dtype or summed.shape[-1] != width:
            return layer.forward_native(x, residual)
        out, rows = torch.empty_like(summed), summed.numel() // width
        elementwise.rms_norm(
            LIKE[dtype],
            summed.data_ptr(),
            out.data_ptr(),
            rows,
            width,
            weight.data_ptr(),
            offset,
            epsilon,
        )
        return out if residual is None else (out, summed)

    return forward


def _gate(layer: Any) -> Forward | None:
    if type(layer) is SiluAndMul:
        linear, cubic = 1.0, 0.0
    elif type(layer) is GeluAndMul and layer.approximate == "tanh":
        linear, cubic = _GELU_SLOPE, _GELU_SLOPE * 0.044715
    else:
        return None

    def forward(x: torch.Tensor) -> torch.Tensor:
        *leading, both = x.shape
        x, out = x.contiguous(), torch.empty(*leading, both // 2, dtype=x.dtype)
        rows = x.numel() // both
        elementwise.gate(
            LIKE[x.dtype], x.data_ptr(), out.data_ptr(), rows, both // 2, linear, cubic
        )
        return out

    return forward


def _rotation(layer: Any) -> Forward | None:
    if not (_inherits(layer, "forward_native", RotaryEmbedding) and layer.is_neox_style):
        return None
    size = layer.head_size

    def forward(positions: torch.Tensor, query: torch.Tensor, key: Any = None) -> Any:
        table = layer.cos_sin_cache
        if key is None or positions.ndim != 1 or not _are_rows(table.dtype, 2, query, key):
            return layer.forward_native(positions, query, key)
        angles, half = table.index_select(0, positions), table.shape[1] // 2
        like, cos_at = LIKE[table.dtype], angles.data_ptr()
        sin_at = cos_at + half * like.itemsize
        for x in (query, key):
            rows = len(positions), x.stride(0), x.shape[1] // size, size
            elementwise.rotate(like, x.data_ptr(), *rows, cos_at, sin_at, half)
        return query, key

    return forward


def _are_rows(dtype: torch.dtype, ndim: int, *tensors: torch.Tensor) -> bool:
    return all(x.dtype == dtype and x.ndim == ndim and x.stride(-1) == 1 for x in tensors)


def _transformers_rotation(module: Any) -> Forward | None:
    """vLLM runs Llama and others with Transformers' code, where the rotation is a global function.

    The module gets a copy of its forward that sees ours under that name; nothing else does.
    """
    function = getattr(vars(module).get("forward"), "__func__", None)
    if function is None or _ROTATION not in function.__code__.co_names:
        return None
    general = function.__globals__[_ROTATION]

    def rotate(query: Any, key: Any, cos: Any, sin: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes [1, head, token, channel], and tables of [1, token, channel]."""
        dtype, (*_, tokens, width) = cos.dtype, cos.shape
        is_plain = not args and not kwargs and _are_rows(dtype, 4, query, key)
        if not is_plain or any(
            (x.shape[0], *x.shape[2:]) != (1, tokens, width) for x in (query, key)
        ):
            return general(query, key, cos, sin, *args, **kwargs)
        cos, sin = cos.contiguous(), sin.contiguous()
        for x in (query, key):
            rows = tokens, x.stride(2), x.shape[1], x.stride(1)
            elementwise.rotate(
                LIKE[dtype], x.data_ptr(), *rows, cos.data_ptr(), sin.data_ptr(), width // 2
            )
        return query, key

    if not _turns_halves(general):
        return None
    names = function.__globals__ | {_ROTATION: rotate}
    copy = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return types.MethodType(copy, module)


def _turns_halves(rotate: Forward) -> bool:
    """Whether it pairs channel c with c + half, as the kernel does. Some pair neighbours."""
    x = torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]])
    cos, sin = torch.tensor([[[2.0, 3.0, 2.0, 3.0]]]), torch.tensor([[[5.0, 7.0, 5.0, 7.0]]])
    try:
        return [y.flatten().tolist() for y in rotate(x, x, cos, sin)] == [[-13, -22, 11, 26]] * 2
    except (TypeError, RuntimeError, IndexError):
        return False
