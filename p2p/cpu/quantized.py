"""vLLM's quantization methods make and load a layer's tensors. From there on, ours take over.

Only weights stay quantized. Where a GPU would also round the activations to 8 bits, this does not.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from p2p.cpu import formats
from p2p.cpu.experts import Experts
from p2p.cpu.linear import Product, pack_without_growing
from p2p.cpu.runner.registry import originals
from p2p.errors import P2PError

_PLAIN_EXPERTS = "UnquantizedFusedMoEMethod"
# By the class of vLLM's method, or of a compressed-tensors layer's scheme.
_READERS: dict[str, formats.Reader] = {
    "AutoAWQMarlinLinearMethod": formats.awq,
    "AutoAWQMoEMethod": formats.awq,
    "AutoGPTQLinearMethod": formats.gptq,
    "AutoGPTQMoEMethod": formats.gptq,
    "CompressedTensorsWNA16": formats.packed_integers,
    "CompressedTensorsWNA16MoEMethod": formats.packed_integers,
    "CompressedTensorsW8A8Int8": formats.single_bytes,
    "CompressedTensorsW8A8Int8MoEMethod": formats.single_bytes,
    "CompressedTensorsW8A8Fp8": formats.single_bytes,
    "CompressedTensorsW8A16Fp8": formats.single_bytes,
    "CompressedTensorsW8A8Fp8MoEMethod": formats.single_bytes,
    "Fp8LinearMethod": formats.single_bytes,
    "Fp8MoEMethod": formats.single_bytes,
    "GptOssMxfp4MoEMethod": formats.mxfp4,
}
_FINISH = "vllm.model_executor.model_loader.utils:process_weights_after_loading"


class PackedLinear(LinearMethodBase):
    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return layer.cpu_linear(x, None, bias)


def _reader(layer: Any) -> formats.Reader | None:
    """None if the layer is not quantized."""
    method = getattr(layer, "quant_method", None)
    name = type(method).__name__
    if name == "CompressedTensorsLinearMethod":
        name = type(layer.scheme).__name__
    if (
        not isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding)
        or isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod | None)
        or name == _PLAIN_EXPERTS
    ):
        return None
    if name not in _READERS:
        raise P2PError(f"this model's quantization ({name}) needs a GPU.")
    return _READERS[name]


def _finish_loading(model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
    for layer in model.modules():
        reader = _reader(layer)
        if isinstance(layer, RoutedExperts):
            _take_experts(layer, reader, model_config.dtype)
        elif reader is not None:
            _take_linear(layer, reader, model_config.dtype)
    originals[_FINISH](model, model_config, device)


def _take_linear(layer: Any, reader: formats.Reader, dtype: torch.dtype) -> None:
    inputs = getattr(layer, "input_size_per_partition", None) or layer.input_size
    widths, block = getattr(layer, "logical_widths", []), getattr(layer, "weight_block_size", None)
    layer.cpu_linear = reader(formats.Stored(_release(layer, ""), inputs, widths, block, dtype))
    layer.weight = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    layer.quant_method = PackedLinear()


def _take_experts(layer: Any, reader: formats.Reader | None, dtype: torch.dtype) -> None:
    config = layer.moe_config
    width, inner = config.hidden_dim, config.intermediate_size_per_partition
    block = getattr(layer.quant_method, "scale_block_size", None)
    block = block or getattr(layer, "weight_block_size", None)

    def products(prefix: str, inputs: int, widths: list[int]) -> list[Product]:
        stacks = _release(layer, prefix)
        each = [
            {n: s[expert] for n, s in stacks.items()} for expert in range(layer.local_num_experts)
        ]
        if reader is None:
            return [pack_without_growing(tensors["weight"]) for tensors in each]
        return [reader(formats.Stored(tensors, inputs, widths, block, dtype)) for tensors in each]

    ups = products("w13_", width, [inner] * config.w13_num_shards)
    downs = products("w2_", inner, [width])
    del layer.quant_method  # It may be a module, which only another module could replace.
    layer.quant_method = Experts(layer, list(zip(ups, downs, strict=True)))


def _release(layer: Any, prefix: str) -> dict[str, torch.Tensor]:
    """Empties the parameters, but for biases. Models keep their own references to some."""
    taken = {}
    for name, parameter in layer.named_parameters(recurse=False):
        if name.startswith(prefix) and not name.endswith("bias"):
            taken[name.removeprefix(prefix)] = parameter.data
            parameter.data = parameter.data.new_empty(0)
    return taken


class _NoKernel:
    """Stands for the kernel that a method would choose for the device, and never calls."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def is_monolithic() -> bool:
        return False

    def input_quant_key(self) -> None:
        return None


_LAYERS = "vllm.model_executor.layers"
SWAPS: dict[str, Any] = {
    _FINISH: _finish_loading,
    "vllm.model_executor.kernels.linear:choose_mp_linear_kernel": lambda *_, **__: _NoKernel,
    **{
        f"vllm.model_executor.kernels.linear:init_{kind}_linear_kernel": _NoKernel
        for kind in ("fp8", "int8", "wfp8_a16")
    },
    **{
        f"{_LAYERS}.fused_moe.oracle.{kind}:select_{kind.removeprefix('int_')}_moe_backend": (
            lambda *_, **__: (None, _NoKernel)
        )
        for kind in ("unquantized", "fp8", "int8", "int_wna16", "mxfp4")
    },
    # These would have vLLM look for other kernels, where a GPU's would not take the sizes.
    f"{_LAYERS}.quantization.utils.marlin_utils:check_moe_marlin_supports_layer": (
        lambda *_, **__: True
    ),
    f"{_LAYERS}.quantization.utils.marlin_utils:verify_marlin_supported": lambda *_, **__: None,
}
