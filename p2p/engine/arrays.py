"""Tensors to and from their form on the wire."""

import math

import numpy as np
import torch

from p2p.protocol.messages import Array, ProtocolError

DTYPES = {str(v).removeprefix("torch."): v for v in vars(torch).values() if type(v) is torch.dtype}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def from_tensor(values: torch.Tensor | np.ndarray) -> Array:
    tensor = torch.as_tensor(values).contiguous()
    data = tensor.reshape(-1).view(torch.uint8).numpy().data
    return Array(dtype_name(tensor.dtype), tuple(tensor.shape), data)


def to_tensor(array: Array) -> torch.Tensor:
    dtype = DTYPES.get(array.dtype)
    if dtype is None or math.prod(array.shape) * dtype.itemsize != array.data.nbytes:
        raise ProtocolError(
            f"a peer sent {array.data.nbytes} bytes as an array of {array.dtype!r} {array.shape}."
        )
    # A frame holds its arrays at any offset; a tensor must be aligned.
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(array.data, np.uint8)
    return tensor
