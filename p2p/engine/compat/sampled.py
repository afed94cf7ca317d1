"""How the tokens that the last stage sampled reach the model runners of the other stages."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from vllm.distributed.parallel_state import get_pp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.pp_utils import PPHandler, compute_need_sampled_mask

from p2p.protocol.messages import Anchor, Sampled


class RingPPHandler(PPHandler):
    """Tells a stage that does not sample what the last stage sampled.

    vLLM's handler broadcasts that, a fixed number of steps ahead. Here it comes from the scheduler
    with a later step, so any number of steps may be in flight.
    """

    def __init__(self, max_num_reqs: int, num_speculative_steps: int, device: torch.device) -> None:
        # The base class would open a CUDA stream and a process group for its broadcast.
        self.is_last_rank = get_pp_group().is_last_rank
        self.device = device
        self.upstream_aux_keys = self.local_aux_keys = ()
        self.num_aux_hidden_states = 0
        self.relay_positions = False
        self.sequence_parallel: frozenset[str] = frozenset()
        self._sampled: dict[str, torch.Tensor] | None = None
        self._max_drafts = num_speculative_steps

    def put(self, sampled: dict[str, Sampled], drafts: dict[str, list[int]], states: Any) -> None:
        """Before a step runs: note what was sampled since the last, and the drafts to check."""
        slots = states.req_id_to_index
        if drafts:
            rows = self._to_device(_padded(drafts.values(), self._max_drafts))
            with torch.inference_mode():
                states.draft_tokens[self._to_device([slots[id_] for id_ in drafts])] = rows
        if not self.is_last_rank:
            # After a loss, a stage has dropped the requests that the last results were for.
            self._stage({slots[id_]: each for id_, each in sampled.items() if id_ in slots})

    def _to_device(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return async_tensor_h2d(np.asarray(values), self.device, dtype)

    def warm_up(self) -> None:
        """Have the next step compile the update kernel, on a slot that the kernel skips."""
        if not self.is_last_rank:
            self._stage({-1: Sampled([0], 0)})

    def _stage(self, by_slot: dict[int, Sampled]) -> None:
        if not by_slot:
            return
        tokens = [each.tokens for each in by_slot.values()]
        rejected = [each.num_rejected for each in by_slot.values()]
        self._sampled = {
            "idx_mapping": self._to_device(list(by_slot)),
            "sampled_tokens": self._to_device(_padded(tokens, 1 + self._max_drafts)),
            "num_sampled": self._to_device(list(map(len, tokens)), torch.int32),
            "num_rejected": self._to_device(rejected, torch.int32),
        }

    def get_prev_sampled_outputs(self, has_forward: bool = True) -> dict[str, torch.Tensor] | None:
        sampled, self._sampled = self._sampled, None
        return sampled

    def receive(self, input_batch: Any, recv_drafts: bool) -> bool:
        samples = compute_need_sampled_mask(input_batch)
        return samples is not None and bool(samples.all())

    def send_positions(self, output: Any, positions: torch.Tensor) -> Any:
        """All that leaves a stage passes here. MiniCPM gives no residual, yet expects one."""
        for name, tensor in output.tensors.items():
            if tensor is None:
                output.tensors[name] = torch.zeros_like(output.tensors["hidden_states"])
        return super().send_positions(output, positions)

    def broadcast(self, *sampled: Any) -> None:
        """The step's result carries the tokens."""

    def broadcast_drafts(self, draft_tokens: torch.Tensor) -> None:
        """The step's result carries these too."""

    def on_req_idx_freed(self, req_idx: int) -> None:
        """Nothing is kept for a request."""


@torch.inference_mode()
def anchor(runner: Any, anchors: dict[str, Anchor], drafts: dict[str, list[int]]) -> None:
    """Before a step runs: have requests go on from these tokens, as if each had been sampled."""
    runner.update_pp_decode_requests()
    states = runner.req_states
    for id_, (position, token) in anchors.items():
        slot, tokens = states.req_id_to_index[id_], [token, *drafts.get(id_, ())]
        states.num_computed_tokens.gpu[slot] = position
        states.total_len.gpu[slot] = position + 1
        states.last_sampled_tokens[slot] = token
        history = states.all_token_ids.gpu[slot, position : position + len(tokens)]
        history.copy_(async_tensor_h2d(tokens, runner.device, history.dtype))


def _padded(rows: Iterable[list[int]], width: int) -> list[list[int]]:
    return [row + [0] * (width - len(row)) for row in rows]
