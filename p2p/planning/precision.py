"""How many bytes each of a checkpoint's weights takes, as its config states it."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from p2p.shards.config import Config

Part = Literal["attention", "mlp", "experts"]

# vLLM computes in 16 bits unless told otherwise, and narrows a float32 checkpoint.
VALUE_BYTES = 2

# With these, some modules have a scheme of their own.
_OVERRIDES = ("expert_dtype", "store_dtype", "dynamic", "quantized_layers")
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
# A skip list names modules, globs or patterns. These are only read, never run as patterns.
_SKIPPED_LAYER = re.compile(r"layers\.([0-9]{1,6})\b")
_SKIPPED_PARTS: dict[Part, re.Pattern[str]] = {
    "attention": re.compile(r"(self_attn|\b[qo]_proj|layers\.[0-9]+)\W*$"),
    "mlp": re.compile(r"(mlp|shared_experts?|(?<![0-9]\.)down_proj|layers\.[0-9]+)\W*$"),
    "experts": re.compile(r"(mlp|\bexperts|layers\.[0-9]+)\W*$"),
}


@dataclass(frozen=True)
class Precision:
    name: str = "16-bit"
    bits: float = 8 * VALUE_BYTES  # with the scales
    multiplies_in_8_bits: bool = False
    unquantized: frozenset[tuple[int | None, Part]] = frozenset()  # None stands for every layer

    def of(self, layer: int, part: Part) -> "Precision":
        return self if self.unquantized.isdisjoint([(layer, part), (None, part)]) else Precision()


def quantization(config: Config) -> Any:
    return config.whole.get("quantization_config") or config.text.get("quantization_config")


def stated_precision(config: Config) -> Precision | None:
    """None if the config names an unknown scheme, or several."""
    stated = quantization(config)
    try:
        if any(config.text.get(key) or (stated or {}).get(key) for key in _OVERRIDES):
            return None
        return Precision(*_format(stated), _unquantized(stated)) if stated else Precision()
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return None


def activation_bits(config: Config) -> int:
    """The fewest to which a GPU may round what it multiplies with these weights."""
    stated = json.dumps(quantization(config) or {}).lower()
    if re.search(r'nvfp4|"input_activations": \{[^}]*"num_bits": 4', stated):
        return 4
    return 8 if re.search(r'fp[48]|"input_activations": \{', stated) else 16


def packed_bits(config: Config, part: Part) -> int:
    """The bits of each weight in this part's 32-bit words. Four, unless the config says."""
    stated = quantization(config)
    try:
        if "bits" in stated:
            bits = stated["bits"]
        else:
            groups = stated["config_groups"].values()
            fitting = (g for g in groups if ("experts" in str(g["targets"])) == (part == "experts"))
            bits = next(fitting, next(iter(groups)))["weights"]["num_bits"]
    except (LookupError, TypeError, AttributeError, StopIteration):
        return 4
    return bits if type(bits) is int and 0 < bits <= 16 else 4


def _format(stated: dict[str, Any]) -> tuple[str, float, bool]:
    method = stated["quant_method"].lower()
    if method in ("awq", "gptq"):
        return f"{stated['bits']}-bit {method.upper()}", _bits(stated, "bits"), False
    if method == "compressed-tensors":
        group, *others = stated["config_groups"].values()
        if any(other["weights"] != group["weights"] for other in others):
            raise ValueError(others)
        if "Linear" not in group.get("targets", ["Linear"]):
            raise ValueError(group)
        weights, inputs = group["weights"], group.get("input_activations") or {}
        is_fp8 = (weights.get("type"), weights["num_bits"]) == ("float", 8)
        name = "FP8" if is_fp8 else f"{weights['num_bits']}-bit"
        return name, _bits(weights, "num_bits"), inputs.get("num_bits") == 8
    if method == "bitsandbytes":
        return ("8-bit", 8, False) if stated.get("load_in_8bit") else ("4-bit", 4.5, False)
    fp8 = "FP8", 8, True
    return {
        "fp8": fp8,
        "fbgemm_fp8": fp8,
        "mxfp4": ("MXFP4", 4.25, False),
        "nvfp4": ("NVFP4", 4.5, False),
    }[stated["quant_algo"].lower() if method == "modelopt" else method]


def _bits(settings: dict[str, Any], key: str) -> float:
    """Each group of weights has a 16-bit scale and a zero point."""
    bits, group = int(settings[key]), int(settings.get("group_size") or 0)
    if not 0 < bits <= 16:
        raise ValueError(bits)
    return bits + ((16 + bits) / group if group > 0 else 0)


def _unquantized(stated: dict[str, Any]) -> frozenset[tuple[int | None, Part]]:
    names = (name[:200].replace("\\", "") for key in _SKIP_LISTS for name in stated.get(key) or ())
    return frozenset(
        (int(layer[1]) if (layer := _SKIPPED_LAYER.search(name)) else None, part)
        for name in names
        if not re.search("vis(ion|ual)|audio|projector|mtp", name)
        for part, pattern in _SKIPPED_PARTS.items()
        if pattern.search(name)
    )
