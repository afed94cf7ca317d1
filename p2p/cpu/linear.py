"""Packs each linear layer's weight for the fastest matrix product that this processor has."""

import platform
from collections.abc import Callable
from typing import Any

import torch

from p2p.cpu.memory import Arena
from p2p.cpu.native.jit import LIKE, has_feature
from p2p.cpu.native.matmul import PANEL, multiply
from p2p.cpu.native.packed import Code
from p2p.cpu.native.simd import IS_AVX2
from p2p.cpu.native.threads import threads_for

# Called as vLLM calls a layer's `cpu_linear`: with the input, the unused weight and the bias.
Product = Callable[[torch.Tensor, Any, torch.Tensor | None], torch.Tensor]


def pack_layer(layer: Any, remove_weight: bool) -> None:
    """Takes the place of vLLM's `dispatch_cpu_unquantized_gemm`."""
    weight = layer.weight
    if weight.is_meta or weight.ndim != 2 or not weight.numel():
        layer.cpu_linear = getattr(layer, "cpu_linear", None) or torch.nn.functional.linear
        return
    layer.cpu_linear = choose_packing(weight)(weight.detach())
    if remove_weight:
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)


def choose_packing(weight: torch.Tensor) -> Callable[[torch.Tensor], Product]:
    if IS_AVX2 and weight.dtype in LIKE and weight.shape[1] * weight.itemsize % 4 == 0:
        return Panels
    if weight.dtype == torch.float32:
        return Panels if has_feature("avx512f") else pack_for_torch
    if weight.dtype == torch.bfloat16:
        if has_feature("amx-bf16") or has_feature("bf16"):  # Intel's tiles, Arm's instructions
            return pack_for_torch
        if has_feature("avx512bf16") and weight.shape[1] % 2 == 0:
            return Panels
    return pack_widened


def pack_without_growing(weight: torch.Tensor) -> Product:
    """For experts, which are most of their model's memory."""
    if (packing := choose_packing(weight)) is pack_widened:
        return lambda x, _, bias: torch.nn.functional.linear(x, weight, bias)
    return packing(weight)


class OwnProduct:
    """The product by one of our kernels."""

    outputs: int
    inputs: int
    dtype: torch.dtype
    panels: torch.Tensor
    code: Code | None = None  # of quantized weights
    take = Arena().take

    def multiply(self, *arguments: object) -> None:
        multiply(*arguments)

    def __call__(self, x: torch.Tensor, _: Any, bias: torch.Tensor | None) -> torch.Tensor:
        shape, inputs, outputs, dtype = x.shape, self.inputs, self.outputs, self.dtype
        # The kernel takes bare addresses, and checks nothing.
        if shape[-1] != inputs or x.dtype != dtype:
            raise ValueError(f"{x.dtype} {list(shape)} given to a {dtype} layer of {inputs} inputs")
        x, out = x.contiguous(), torch.empty(*shape[:-1], outputs, dtype=dtype)
        bias = None if bias is None else bias.to(dtype).contiguous()
        rows = x.numel() // inputs
        self.multiply(
            threads_for(max(rows, 8) * inputs * outputs),  # few rows wait for memory
            LIKE[dtype],
            x.data_ptr(),
            self.panels.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            rows,
            outputs,
            inputs,
        )
        return out


class Panels(OwnProduct):
    def __init__(self, weight: torch.Tensor) -> None:
        (self.outputs, self.inputs), self.dtype = weight.shape, weight.dtype
        word = weight.dtype if IS_AVX2 else torch.int32
        source = weight.contiguous().view(word)
        if self.outputs % PANEL:
            source = torch.nn.functional.pad(source, (0, 0, 0, -self.outputs % PANEL))
        words = source.shape[1]
        self.panels = self.take(source.nbytes).view(word).view(-1, words, PANEL)
        self.panels.copy_(source.view(-1, PANEL, words).transpose(1, 2))


def pack_for_torch(weight: torch.Tensor) -> Product:
    """oneDNN's own layout on x86, and the weight as it is elsewhere."""
    is_packable = platform.machine() == "x86_64" and (
        weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    if not is_packable:
        return lambda x, _, bias: torch.nn.functional.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, _, bias: linear(x, packed, bias, "none", [], "")


def pack_widened(weight: torch.Tensor) -> Product:
    """Keeps the weight in float32: twice the memory, but torch emulates 16-bit products slowly."""
    wide = weight.float()
    product = choose_packing(wide)(wide)
    return lambda x, _, bias: product(x.float(), _, None if bias is None else bias.float()).to(
        x.dtype
    )
