"""Reads a quantized matrix from the tensors that vLLM's loaders filled, as checkpoints hold it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from p2p.cpu.packed import FP4, FP8, INT8, Packed
from p2p.errors import P2PError

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs lies


@dataclass(frozen=True)
class Stored:
    """One linear layer, or one matrix of one expert."""

    tensors: Mapping[str, Tensor]
    inputs: int
    widths: list[int]  # of the matrices that vLLM joined into it
    block: list[int] | None  # outputs and inputs that share a scale, if both do
    dtype: torch.dtype

    def by_group(self, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Packed:
        if bits not in (4, 8):
            raise P2PError(f"weights of {bits} bits need a GPU.")
        zero = 1 << bits - 1 if zeros is None else zeros.int()
        return Packed((bits, 0), codes, scales, zero, self.inputs // scales.shape[1], self.dtype)


Reader = Callable[[Stored], Packed]


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Each row's codes, from the lowest bits of its first word on."""
    data = words.contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(1) if bits == 4 else data


def awq(stored: Stored) -> Packed:
    codes, zeros = (
        _unpacked(stored.tensors[name], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return stored.by_group(4, codes, stored.tensors["scales"].T, zeros)


def gptq(stored: Stored) -> Packed:
    """vLLM takes only those that are symmetric, and keep their inputs in order."""
    words = stored.tensors["qweight"].T
    bits = 32 * words.shape[1] // stored.inputs
    return stored.by_group(bits, _unpacked(words, bits), stored.tensors["scales"].T, None)


def packed_integers(stored: Stored) -> Packed:
    words, zeros = stored.tensors["weight_packed"], stored.tensors.get("weight_zero_point")
    bits = 32 * words.shape[1] // stored.inputs
    codes = _unpacked(words, bits)[:, : stored.inputs]
    zeros = None if zeros is None else _unpacked(zeros.T, bits).T[: len(codes)]
    return stored.by_group(bits, codes, stored.tensors["weight_scale"], zeros)


def single_bytes(stored: Stored) -> Packed:
    """FP8 or int8, with a scale for each block, each output, or each of the joined matrices."""
    weight, group = stored.tensors["weight"], stored.inputs
    scales = stored.tensors.get("weight_scale_inv", stored.tensors.get("weight_scale"))
    assert scales is not None
    if scales.ndim < 2:
        scales = scales.float().flatten().repeat_interleave(torch.tensor(stored.widths))[:, None]
    elif stored.block:
        scales, group = scales.float().repeat_interleave(stored.block[0], dim=0), stored.block[1]
    codes, scales = weight.view(torch.uint8), scales[: len(weight)]
    if weight.dtype == torch.int8:
        return Packed(INT8, codes ^ 128, scales, 128, group, stored.dtype)
    return Packed(FP8, codes, scales, 0, group, stored.dtype)


def mxfp4(stored: Stored) -> Packed:
    scales = torch.exp2(stored.tensors["weight_scale"].float() - 127)
    return Packed(FP4, _unpacked(stored.tensors["weight"], 4), scales, 0, 32, stored.dtype)
