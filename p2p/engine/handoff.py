"""Where a step enters and leaves vLLM's model runner: activations, and sampled tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.distributed.parallel_state import get_pp_group
from vllm.distributed.pp_transport import PPTransport
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import PIN_MEMORY, async_tensor_h2d
from vllm.v1.worker.gpu.pp_utils import PPHandler, compute_need_sampled_mask

from p2p.engine import arrays
from p2p.ring.messages import Array, ProtocolError, RunningRequests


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


class RingPPHandler(PPHandler):
    """Feeds a stage that does not sample the tokens that its decoding requests sampled last.

    vLLM's handler broadcasts them, a fixed number of steps ahead. Here each step brings the tokens
    of its own requests, from the scheduler, so any number of steps may be in flight and a request
    that was preempted or aborted meanwhile leaves nothing behind.
    """

    def __init__(self, max_num_reqs: int, num_speculative_steps: int, device: torch.device) -> None:
        # The base class would open a CUDA stream and a process group for its broadcast.
        self.is_last_rank = get_pp_group().is_last_rank
        self.device = device
        self.upstream_aux_keys = self.local_aux_keys = ()
        self.num_aux_hidden_states = 0
        self.relay_positions = False
        self._sampled: dict[str, torch.Tensor] | None = None

    def put(self, running: RunningRequests, states: Any) -> None:
        """Before a step runs: note the last token of each request that is past its prompt."""
        if self.is_last_rank or not running.ids:
            return
        slots = np.array([states.req_id_to_index[id_] for id_ in running.ids])
        decoding = np.array(running.num_computed_tokens) >= states.prefill_len.np[slots]
        if decoding.any():
            self._stage(slots[decoding], np.array(running.last_token)[decoding])

    def warm_up(self) -> None:
        """Have the next step compile the update kernel, on a slot that the kernel skips."""
        if not self.is_last_rank:
            self._stage(np.array([-1]), np.array([0]))

    def _stage(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        count = len(slots)
        self._sampled = {
            "idx_mapping": async_tensor_h2d(slots, self.device, torch.int64),
            "sampled_tokens": async_tensor_h2d(tokens[:, None], self.device, torch.int64),
            "num_sampled": torch.ones(count, dtype=torch.int32, device=self.device),
            "num_rejected": torch.zeros(count, dtype=torch.int32, device=self.device),
        }

    def get_prev_sampled_outputs(self) -> dict[str, torch.Tensor] | None:
        sampled, self._sampled = self._sampled, None
        return sampled

    def receive(self, input_batch: Any, recv_drafts: bool) -> bool:
        samples = compute_need_sampled_mask(input_batch)
        return samples is not None and bool(samples.all())

    def broadcast(self, *sampled: Any) -> None:
        """The step's result carries the tokens."""

    def on_req_idx_freed(self, req_idx: int) -> None:
        """Nothing is kept for a request between steps."""
