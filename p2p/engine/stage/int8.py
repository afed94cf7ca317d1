"""Activations as 8-bit integers, with a scale for each 32 values.

A few channels of a residual stream are far larger than the rest, and would set a scale too coarse
for their neighbours. So each block is first turned by a Hadamard matrix, which spreads them evenly.

A packed row is one token: its codes, then its scales. The scales are bfloat16, which has float32's
range. Nothing here reads a value on the host, so a GPU is never waited for.
"""

import functools
import math
from collections.abc import Iterator

import torch

BLOCK = 32
# What an array on the wire has for a dtype. Plain "int8" is a tensor of integers.
WIRE_DTYPE = "int8/32"

_LARGEST_CODE = 127
# Rounding a scale to bfloat16 may shrink it by this much, which must not push a code out of range.
_SCALE_MARGIN = 1 + 2**-8
# vLLM sets no memory aside for our float32 temporaries, so they cover only this many values.
_VALUES_AT_ONCE = 1 << 22


def packed_shape(like: torch.Tensor) -> tuple[int, int]:
    blocks = -(-math.prod(like.shape[1:]) // BLOCK)
    return len(like), blocks * (BLOCK + torch.bfloat16.itemsize)


def is_worth_packing(tensor: torch.Tensor) -> bool:
    """Integers stay exact, and so do rows so narrow that they do not fill a block."""
    is_wide = math.prod(tensor.shape[1:]) >= BLOCK
    return bool(
        is_wide and tensor.is_floating_point() and math.prod(packed_shape(tensor)) < tensor.nbytes
    )


def pack(tensor: torch.Tensor, plus: torch.Tensor | None = None) -> torch.Tensor:
    """The bytes of `tensor`, or of its sum with `plus`, on the same device."""
    packed = torch.empty(packed_shape(tensor), dtype=torch.uint8, device=tensor.device)
    for rows, codes, scales in _slabs(packed):
        values = tensor[rows].flatten(1).float()
        if plus is not None:
            values = values + plus[rows].flatten(1)
        if spare := -values.shape[1] % BLOCK:
            values = torch.nn.functional.pad(values, (0, spare))
        turned = values.reshape(codes.shape) @ _hadamard(tensor.device, 1 / BLOCK)
        peaks = turned.abs().amax(-1, keepdim=True).mul_(_SCALE_MARGIN / _LARGEST_CODE)
        scales.copy_(peaks.clamp_(min=torch.finfo(torch.bfloat16).tiny))
        codes.copy_(turned.div_(scales.float()).round_())
    return packed


def unpack(packed: torch.Tensor, into: torch.Tensor) -> None:
    """Fill `into`, which has the shape of the tensor that was packed."""
    width = math.prod(into.shape[1:])
    for rows, codes, scales in _slabs(packed):
        values = (codes.float() @ _hadamard(into.device, 1)).mul_(scales.float())
        if into.dtype == torch.float16:  # the error could carry its largest values to infinity
            values.clamp_(torch.finfo(into.dtype).min, torch.finfo(into.dtype).max)
        into[rows].copy_(values.flatten(1)[:, :width].unflatten(1, into.shape[1:]))


def _slabs(packed: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Some rows at a time, with views of their codes and scales: [rows, blocks, 32 or 1]."""
    blocks = packed.shape[1] // (BLOCK + torch.bfloat16.itemsize)
    codes = packed[:, : blocks * BLOCK].view(torch.int8).unflatten(1, (blocks, BLOCK))
    scales = packed[:, blocks * BLOCK :].view(torch.bfloat16).unsqueeze(-1)
    step = max(1, _VALUES_AT_ONCE // (blocks * BLOCK))
    for start in range(0, len(packed), step):
        rows = slice(start, start + step)
        yield rows, codes[rows], scales[rows]


@functools.cache
def _hadamard(device: torch.device, size: float) -> torch.Tensor:
    """Entries of plus or minus `size`. At size 1, its square is BLOCK times the identity."""
    matrix = torch.full((1, 1), size, dtype=torch.float32, device=device)
    while len(matrix) < BLOCK:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix
