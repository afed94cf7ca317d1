"""The weights that a step multiplies by, and their sizes in a checkpoint's headers."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from p2p.planning.precision import VALUE_BYTES, Part, Precision, packed_bits, stated_precision
from p2p.shards.config import Config
from p2p.shards.headers import BITS, Tensor

# What goes with quantized weights. They take room, but are no parameters.
_SCALES = re.compile(
    r"(scale\w*|zeros|zero_point|g_idx|weight_shape|absmax|quant_map|SCB|quant_state\.\w+)$"
)
_NOT_LOADED = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")
_ATTENTION = re.compile(r"attn|attention")


@dataclass(frozen=True)
class Matrices:
    count: int
    precision: Precision
    used: float = 1.0  # the share that one token needs: less than all, of experts

    @property
    def size(self) -> float:
        return self.count * self.precision.bits / 8


def measure_layer(
    tensors: Sequence[Tensor], config: Config, experts: int, used: float
) -> tuple[Matrices, ...]:
    parts: dict[Part, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if ".experts." in tensor.name or (len(tensor.shape) > 2 and tensor.shape[0] == experts):
            parts["experts"].append(tensor)
        else:
            parts["attention" if _ATTENTION.search(tensor.name) else "mlp"].append(tensor)
    return tuple(
        measure(held, config, part, used if part == "experts" else 1.0)
        for part, held in sorted(parts.items())
    )


def measure(
    tensors: Sequence[Tensor], config: Config, part: Part = "mlp", used: float = 1.0
) -> Matrices:
    packing = {"I32": 32 / packed_bits(config, part), "U8": 2.0}
    if part == "experts" and config.text.get("expert_dtype") == "fp4":
        packing["I8"] = 2.0
    count = size = in_8_bits = 0.0
    for tensor in tensors:
        if _NOT_LOADED.search(tensor.name):
            continue
        if _SCALES.search(tensor.name):
            size += tensor.size
            continue
        values = math.prod(tensor.shape)
        count += values * packing.get(tensor.dtype, 1)
        size += values * VALUE_BYTES if tensor.dtype in ("F32", "F64") else tensor.size
        in_8_bits += values * (BITS[tensor.dtype] == 8 and tensor.dtype not in packing)
    stated = stated_precision(config)
    # A config that states 8 bits also says whether the inputs have them.
    may_multiply = stated is None or stated.multiplies_in_8_bits or not 8 <= stated.bits < 16
    count = max(1, round(count))
    precision = Precision("", 8 * size / count, may_multiply and in_8_bits > count / 2)
    return Matrices(count, precision, used)
