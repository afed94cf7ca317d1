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
    that was preempted or aborted meanwhile leaves nothing behind. Which of its guesses were
    accepted follows from how far the request has come since.
    """

    def __init__(self, max_num_reqs: int, num_speculative_steps: int, device: torch.device) -> None:
        # The base class would open a CUDA stream and a process group for its broadcast.
        self.is_last_rank = get_pp_group().is_last_rank
        self.device = device
        self.upstream_aux_keys = self.local_aux_keys = ()
        self.num_aux_hidden_states = 0
        self.relay_positions = False
        self._sampled: dict[str, torch.Tensor] | None = None
        self._most_drafts = num_speculative_steps
        self._guessed: dict[int, tuple[int, list[int]]] = {}  # by slot: where they start, and they

    def put(self, running: RunningRequests, drafts: dict[str, list[int]], states: Any) -> None:
        """Before a step runs: note what its requests sampled last, and their next guesses."""
        if drafts:
            self._write_drafts(drafts, states)
        if self.is_last_rank or not running.ids:
            return
        slots = np.array([states.req_id_to_index[id_] for id_ in running.ids])
        computed = np.array(running.num_computed_tokens)
        decoding = computed >= states.prefill_len.np[slots]
        if decoding.any():
            self._stage(slots[decoding], computed[decoding], np.array(running.last_token)[decoding])
        if drafts:
            for id_, slot, start in zip(running.ids, slots.tolist(), computed + 1, strict=True):
                if id_ in drafts:
                    self._guessed[slot] = start, drafts[id_]

    def _write_drafts(self, drafts: dict[str, list[int]], states: Any) -> None:
        slots = [states.req_id_to_index[id_] for id_ in drafts]
        rows = [draft + [0] * (self._most_drafts - len(draft)) for draft in drafts.values()]
        with torch.inference_mode():
            states.draft_tokens[self._to_device(slots)] = self._to_device(rows)

    def _to_device(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return async_tensor_h2d(np.asarray(values), self.device, dtype)

    def warm_up(self) -> None:
        """Have the next step compile the update kernel, on a slot that the kernel skips."""
        if not self.is_last_rank:
            self._stage(np.array([-1]), np.array([0]), np.array([0]))

    def _stage(self, slots: np.ndarray, computed: np.ndarray, last_tokens: np.ndarray) -> None:
        count = len(slots)
        tokens = np.zeros((count, 1 + self._most_drafts), np.int64)
        accepted, rejected = np.zeros((2, count), np.int32)
        for row, slot in enumerate(slots.tolist() if self._guessed else ()):
            if slot in self._guessed:
                start, draft = self._guessed.pop(slot)
                right = accepted[row] = computed[row] - start
                rejected[row] = len(draft) - right
                tokens[row, :right] = draft[:right]
        tokens[np.arange(count), accepted] = last_tokens
        self._sampled = {
            "idx_mapping": self._to_device(slots),
            "sampled_tokens": self._to_device(tokens),
            "num_sampled": self._to_device(accepted + 1, torch.int32),
            "num_rejected": self._to_device(rejected, torch.int32),
        }

    def get_prev_sampled_outputs(self) -> dict[str, torch.Tensor] | None:
        sampled, self._sampled = self._sampled, None
        return sampled

    def receive(self, input_batch: Any, recv_drafts: bool) -> bool:
        samples = compute_need_sampled_mask(input_batch)
        return samples is not None and bool(samples.all())

    def broadcast(self, *sampled: Any) -> None:
        """The step's result carries the tokens."""

    def broadcast_drafts(self, draft_tokens: torch.Tensor) -> None:
        """The step's result carries these too."""

    def on_req_idx_freed(self, req_idx: int) -> None:
        self._guessed.pop(req_idx, None)
