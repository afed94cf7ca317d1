"""A quantized weight, in the one layout that the kernel reads, whatever its checkpoint's was."""

import math

import torch
from torch.nn.functional import pad

from p2p.cpu.linear import OwnProduct
from p2p.cpu.native.matmul import PANEL
from p2p.cpu.native.packed import MAX_SPAN, OWN_ZEROS, multiply_packed
from p2p.cpu.native.simd import LANES
from p2p.errors import P2PError

INT4, INT8, FP4, FP8 = (4, 0), (8, 0), (4, 1), (8, 3)  # bits, and those of the mantissa


class Packed(OwnProduct):
    def __init__(
        self,
        kind: tuple[int, int],
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | int,
        group: int,
        dtype: torch.dtype,
    ) -> None:
        """`codes` are bytes, as [output, input]. Scales and zero points are [output, group]."""
        (self.outputs, self.inputs), self.dtype = codes.shape, dtype
        span = MAX_SPAN if group >= self.inputs else math.gcd(group, MAX_SPAN)
        if span % LANES:
            raise P2PError(f"weights that are quantized in groups of {group} need a GPU.")
        slices, rows = -(-self.inputs // span), -self.outputs % PANEL
        heads = _with_zeros(scales.float(), zeros)[:, torch.arange(slices) * span // group]
        heads = pad(heads, (0, 0, 0, rows)).view(-1, PANEL, slices).transpose(1, 2)
        words = _to_words(pad(codes, (0, -self.inputs % span, 0, rows)), kind[0])
        words = words.view(len(heads), PANEL, slices, -1).permute(0, 2, 3, 1)
        parts = [part.contiguous().view(torch.int8).flatten(2) for part in (heads, words)]
        self.panels = self.take(sum(part.numel() for part in parts))
        torch.cat(parts, dim=2, out=self.panels.view(len(heads), slices, -1))
        self.code = *kind, span, heads.itemsize, zeros if isinstance(zeros, int) else OWN_ZEROS

    def multiply(self, *arguments: object) -> None:
        multiply_packed(self.code, *arguments)


def _with_zeros(scales: torch.Tensor, zeros: torch.Tensor | int) -> torch.Tensor:
    if not isinstance(zeros, int):
        return (scales.contiguous().view(torch.int32) + 128) & -256 | zeros
    return short if (short := scales.bfloat16()).float().equal(scales) else scales


def _to_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    halves = codes.view(len(codes), -1, 16 // bits, 2).transpose(2, 3)
    if bits == 4:
        halves = halves[..., ::2] | halves[..., 1::2] << 4
    return halves.contiguous().view(len(codes), -1).view(torch.int32)
