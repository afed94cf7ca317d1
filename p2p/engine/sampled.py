"""How the tokens that the last stage sampled reach the model runners of the other stages."""

from typing import Any

import numpy as np
import torch
from vllm.distributed.parallel_state import get_pp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.pp_utils import PPHandler, compute_need_sampled_mask

from p2p.ring.messages import RunningRequests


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
