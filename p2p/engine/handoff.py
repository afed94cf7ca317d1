"""Where a step's activations enter and leave vLLM's model runner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.distributed.pp_transport import PPTransport
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import PIN_MEMORY

from p2p.engine import arrays
from p2p.ring.messages import Array, ProtocolError


@dataclass
class HostCopy:
    """A stage's output, on its way from the device."""

    tensors: dict[str, torch.Tensor]
    checksum: torch.Tensor
    copied: Any

    def wait(self) -> dict[str, Array]:
        if self.copied is not None:
            self.copied.synchronize()
        if not self.checksum.isfinite():
            raise FloatingPointError("NaN or infinity in the activations")
        return {name: arrays.from_tensor(tensor) for name, tensor in self.tensors.items()}


class RingTransport(PPTransport):
    """Gives the runner the activations that a step brought, and takes those that it makes.

    Nothing here waits for a peer, so a stage warms up alone: on zeros, and with its output dropped.
    """

    def __init__(self, asynchronous: bool) -> None:
        self.inputs: IntermediateTensors | None = None
        self.output: HostCopy | None = None
        self.warming_up = False
        self.int8 = False  # set on rank 0; a later stage passes on what kind it was sent
        self._asynchronous = asynchronous

    def put(self, activations: dict[str, Array], num_tokens: int) -> None:
        """Copy straight into the runner's input buffers, which CUDA graphs have captured."""
        assert self.inputs is not None
        buffers = {name: buffer[:num_tokens] for name, buffer in self.inputs.tensors.items()}
        needed = {name: (arrays.dtype_name(b.dtype), tuple(b.shape)) for name, b in buffers.items()}
        given = {name: (array.dtype, array.shape) for name, array in activations.items()}
        if given != needed:
            raise ProtocolError(f"the stage before sent activations {given}; expected {needed}.")
        for name, buffer in buffers.items():
            buffer.copy_(_staged(activations[name], buffer), non_blocking=True)

    def recv(self, pp_group: Any) -> IntermediateTensors:
        assert self.inputs is not None
        if self.warming_up:
            # Layers add to these in place. Run after run that overflows, and NaN would stay in
            # the KV blocks that warm-up writes.
            for buffer in self.inputs.tensors.values():
                buffer.zero_()
        return self.inputs

    def send(self, tensors: dict[str, torch.Tensor], pp_group: Any) -> None:
        if self.warming_up:
            return  # its steps are the largest, and torch never gives pinned memory back
        # The next step reuses these buffers. On a GPU the copies queue ahead of it on the stream.
        checksum = torch.stack([t.sum(dtype=torch.float32) for t in tensors.values()]).sum()
        on_host = {name: _to_host(tensor) for name, tensor in tensors.items()}
        self.output = HostCopy(on_host, _to_host(checksum), None)
        if self._asynchronous:
            self.output.copied = torch.Event(blocking=True)
            self.output.copied.record()


def _host_buffer(like: torch.Tensor) -> torch.Tensor:
    """Only a copy to or from pinned memory leaves this thread free to launch more work."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=PIN_MEMORY)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return _host_buffer(tensor).copy_(tensor, non_blocking=True)


def _staged(array: Array, like: torch.Tensor) -> torch.Tensor:
    if array.data.nbytes != like.nbytes:
        raise ProtocolError(
            f"the stage before sent {array.data.nbytes} bytes of activations, not {like.nbytes}."
        )
    host = _host_buffer(like)
    host.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(array.data, np.uint8)
    return host
