"""Where a step's activations enter and leave vLLM's model runner."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_tp_group
from vllm.distributed.pp_transport import PPTransport
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import PIN_MEMORY

from p2p.engine import arrays
from p2p.engine.stage import int8
from p2p.errors import P2PError
from p2p.protocol.messages import Array, ProtocolError
from p2p.shards.architectures import ADDS_RESIDUAL

HIDDEN, RESIDUAL = "hidden_states", "residual"
SUM = "hidden_states+residual"


@dataclass
class HostCopy:
    """A stage's output, on its way from the device."""

    tensors: dict[str, torch.Tensor]
    packed: dict[str, tuple[int, ...]]  # those in int8, with the shapes that they stand for
    checksum: torch.Tensor
    copied: Any

    def wait(self) -> dict[str, Array]:
        if self.copied is not None:
            self.copied.synchronize()
        if not self.checksum.isfinite():
            raise FloatingPointError("NaN or infinity in the activations")
        sent = {name: arrays.from_tensor(tensor) for name, tensor in self.tensors.items()}
        return sent | {n: Array(int8.WIRE_DTYPE, s, sent[n].data) for n, s in self.packed.items()}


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
        self._adds_residual = False

    def attach(self, runner: Any) -> None:
        """Learn the runner's input buffers and its kind of model, once that is loaded."""
        self.inputs = runner.intermediate_tensors
        model = type(runner.get_model())
        self._adds_residual = (
            model.__module__.startswith(("vllm.model_executor.models.", "vllm.models."))
            and model.__name__ in ADDS_RESIDUAL
        )

    def put(self, activations: dict[str, Array], num_tokens: int) -> None:
        """Copy straight into the runner's input buffers, which CUDA graphs have captured."""
        assert self.inputs is not None
        buffers = {name: buffer[:num_tokens] for name, buffer in self.inputs.tensors.items()}
        if SUM in activations and {HIDDEN, RESIDUAL} <= buffers.keys():
            buffers.pop(HIDDEN).zero_()
            buffers[SUM] = buffers.pop(RESIDUAL)
        self.int8 = any(array.dtype == int8.WIRE_DTYPE for array in activations.values())
        needed = {name: (self._wire_dtype(b), tuple(b.shape)) for name, b in buffers.items()}
        given = {name: (array.dtype, array.shape) for name, array in activations.items()}
        if given != needed:
            raise ProtocolError(f"the stage before sent activations {given}; expected {needed}.")
        for name, buffer in buffers.items():
            if self._packs(buffer):
                packed = _staged(activations[name], int8.packed_shape(buffer), torch.uint8)
                int8.unpack(packed.to(buffer.device, non_blocking=True), buffer)
            else:
                staged = _staged(activations[name], buffer.shape, buffer.dtype)
                buffer.copy_(staged, non_blocking=True)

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
        leaving, packed = {}, {}
        for name, (tensor, *plus) in self._terms(tensors).items():
            if self._packs(tensor):
                leaving[name], packed[name] = int8.pack(tensor, *plus), tuple(tensor.shape)
            else:
                leaving[name] = sum(plus, tensor)
        on_host = {name: _to_host(tensor) for name, tensor in leaving.items()}
        self.output = HostCopy(on_host, packed, _to_host(checksum), None)
        if self._asynchronous:
            self.output.copied = torch.Event(blocking=True)
            self.output.copied.record()

    def _terms(self, tensors: dict[str, torch.Tensor]) -> dict[str, list[torch.Tensor]]:
        """For each array to send, the tensors that add up to it."""
        terms = {name: [tensor] for name, tensor in tensors.items()}
        # Some of vLLM's norms add in float32 and use the sum unrounded, so a 16-bit one is inexact.
        if self._adds_residual and (
            self._packs(tensors[HIDDEN]) or tensors[HIDDEN].dtype == torch.float32
        ):
            terms[SUM] = terms.pop(HIDDEN) + terms.pop(RESIDUAL)
        return terms

    def _packs(self, tensor: torch.Tensor) -> bool:
        return self.int8 and int8.is_worth_packing(tensor)

    def _wire_dtype(self, tensor: torch.Tensor) -> str:
        return int8.WIRE_DTYPE if self._packs(tensor) else arrays.dtype_name(tensor.dtype)


class SharedTransport(RingTransport):
    """For a stage's several workers. Between layers each holds all of the activations, so only the
    first meets the ring, and the next stage may have any number of workers."""

    def __init__(self, asynchronous: bool, meets_ring: bool) -> None:
        super().__init__(asynchronous)
        self._meets_ring = meets_ring

    def attach(self, runner: Any) -> None:
        super().attach(runner)
        if runner.pp_handler and runner.pp_handler.sequence_parallel:
            raise P2PError(
                "each worker holds a part of this model's activations. Use one GPU a stage."
            )
        if self.inputs is not None:
            # NCCL takes memory at its first broadcast, and later the KV cache leaves none.
            self._share(runner.max_num_tokens)

    def put(self, activations: dict[str, Array], num_tokens: int) -> None:
        if self._meets_ring:
            super().put(activations, num_tokens)
        self._share(num_tokens)

    def send(self, tensors: dict[str, torch.Tensor], pp_group: Any) -> None:
        if self._meets_ring:
            super().send(tensors, pp_group)

    def _share(self, num_tokens: int) -> None:
        assert self.inputs is not None
        # The layers' own communicator, which on a GPU queues on their stream and waits for nothing.
        communicator = get_tp_group().device_communicator
        for buffer in self.inputs.tensors.values():
            communicator.broadcast(buffer[:num_tokens].view(-1).view(torch.uint8), 0)


def _host_buffer(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Only a copy to or from pinned memory leaves this thread free to launch more work."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=PIN_MEMORY)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return _host_buffer(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)


def _staged(array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if array.data.nbytes != (size := math.prod(shape) * dtype.itemsize):
        raise ProtocolError(
            f"the stage before sent {array.data.nbytes} bytes of activations, not {size}."
        )
    host = _host_buffer(shape, dtype)
    host.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(array.data, np.uint8)
    return host
