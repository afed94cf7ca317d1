"""What only a GPU can run, told from a model's config alone."""

from typing import Any

_QUANTIZATIONS = "awq auto_awq gptq auto_gptq fp8 compressed-tensors mxfp4 gpt_oss_mxfp4".split()  # noqa: SIM905
_OWN_KERNELS = "layers that vLLM has only GPU kernels for"
# By the start of the language model's type.
_FAMILIES = {
    "beam": _OWN_KERNELS,
    "deepseek_v4": "its sparse attention",
    "flint": _OWN_KERNELS,
    "hrm_text": "its attention that is not causal",
    "inkling": _OWN_KERNELS,
    "kimi_linear": _OWN_KERNELS,
    "longcat_flash": _OWN_KERNELS,
    "mimo_v2": "its keys and values of different sizes",
    "minimax_m3": "its sparse attention",
    "muse_spark": _OWN_KERNELS,
    "olmo_hybrid": _OWN_KERNELS,
    "qwen4_exp": "its sparse attention",
}


def what_needs_a_gpu(config: dict[str, Any]) -> str | None:
    """Reads on from "this model needs a GPU, for"."""
    text = inner if isinstance(inner := config.get("text_config"), dict) else config
    if text.get("index_topk"):
        return "its sparse attention"
    for family, part in _FAMILIES.items():
        if str(text.get("model_type")).startswith(family):
            return part
    stated = config.get("quantization_config") or text.get("quantization_config")
    try:
        unknown = stated and _unknown_quantization(stated)
    except (LookupError, TypeError, AttributeError):
        unknown = "not understood"
    return f"its quantization ({str(unknown)[:80]})" if unknown else None


def _unknown_quantization(stated: dict[str, Any]) -> str | None:
    if (method := stated["quant_method"].lower()) not in _QUANTIZATIONS:
        return str(method)
    if stated.get("transform_config") or stated.get("sparsity_config"):
        return "rotated or sparse weights"
    for group in (stated.get("config_groups") or {}).values():
        weights, inputs = group["weights"], group.get("input_activations")
        kind, bits = weights.get("type", "int"), weights["num_bits"]
        if (kind, bits) not in (("int", 4), ("int", 8), ("float", 8)):
            return f"{kind} weights of {bits} bits"
        if inputs and (bits == 4 or weights.get("group_size")):
            return f"grouped {kind} weights with quantized activations"
    return None
