"""Runs vLLM's separate draft model on any tokens of one request, outside a step."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample import gumbel

from p2p.planning.drafting import CANDIDATES
from p2p.planning.tree import Node, Tree


class DraftPasses:
    def __init__(self, runner: Any, propose: Callable[..., Any]) -> None:
        self._runner, self._propose, self._states = runner, propose, runner.req_states
        self.tokens_read = np.zeros(runner.max_num_reqs, np.int64)  # by slot
        self._held: dict[str, Node] = {}  # the path that the draft model has read
        self._last = torch.zeros_like(self._states.last_sampled_tokens)

    def catch_up(self, slot: int, until: int) -> None:
        """Give it a request's unread tokens, as if they were a prompt."""
        start = int(self.tokens_read[slot])
        self._read(slot, start, self._states.all_token_ids.gpu[slot, start:until], 0)

    def gather_blocks(self, slots: torch.Tensor, rows: int) -> None:
        """The speculator reads the block tables that were last gathered."""
        before_step = self._on_device(self._states.num_computed_tokens_np, torch.int32)
        self._runner.block_tables.gather_block_tables(
            slots, num_reqs_padded=rows, num_computed_tokens=before_step
        )

    def last_position(self, id_: str) -> int:
        tables, slot = self._runner.block_tables, self._states.req_id_to_index[id_]
        room = (tables.num_blocks.np[:, slot] * tables.block_sizes).min()
        return int(min(room, self._runner.max_model_len - 1, self._states.max_seq_len[slot]) - 1)

    @torch.inference_mode()
    def candidates(self, id_: str, tree: Tree, node: Node) -> tuple[dict[int, float], bool]:
        slot, origin = self._states.req_id_to_index[id_], tree.origin
        speculator, heard = self._runner.speculator, []
        with self._runner.draft_context():
            if id_ not in self._held:
                self.catch_up(slot, origin.position + 1)
                origin.token = int(self._states.all_token_ids.gpu[slot, origin.position])
            shared = self._held.get(id_, origin).shared_with(node)
            start = min(shared.position + 1, node.position - 1)
            *before, last = (each.token for each in node.since(start))
            self._held[id_], compute = node, speculator.compute_draft_logits

            def listen(*args: Any) -> torch.Tensor:
                heard.append(compute(*args))
                return heard[-1]

            speculator.compute_draft_logits = listen
            try:
                self._read(slot, start, self._on_device(before, torch.int32), last)
            finally:
                speculator.compute_draft_logits = compute
        # A pass that is replayed as one whole CUDA graph shows no logits.
        return self._likeliest(heard[-1][:1], slot, node.position) if heard else ({}, False)

    def leave(self, id_: str, tree: Tree) -> None:
        slot = self._states.req_id_to_index[id_]
        if (held := self._held.pop(id_, None)) is not None:
            self.tokens_read[slot] = held.shared_with(tree.root).position + 1
        else:
            self.tokens_read[slot] = min(self.tokens_read[slot], tree.origin.position + 1)

    def _likeliest(
        self, logits: torch.Tensor, slot: int, position: int
    ) -> tuple[dict[int, float], bool]:
        """To be sampled, under the very noise that the model will have at this position."""
        sampling, logits = self._runner.sampler.sampling_states, logits.float()
        temperature = float(sampling.temperature.np[slot])
        probabilities = (logits[0] / (temperature or 1)).softmax(-1).nan_to_num()
        slots, positions = self._on_device([slot]), self._on_device([position])
        picked = []
        for _ in range(CANDIDATES):
            token = gumbel.gumbel_sample(
                *(logits, slots, sampling.temperature.gpu, sampling.seeds.gpu, positions),
                apply_temperature=True,
                is_drafting=False,
                use_fp64=self._runner.speculator.use_fp64_gumbel,
            )
            logits = logits.index_fill(1, token, float("-inf"))
            picked.append(token)
        tokens = torch.cat(picked)
        found = dict(zip(tokens.tolist(), probabilities[tokens].tolist(), strict=True))
        return found, temperature > 0

    def _read(self, slot: int, start: int, tokens: torch.Tensor, last: int) -> None:
        """The speculator adds `last` to each piece of the tokens. The next piece writes over it."""
        runner, slots = self._runner, self._on_device([slot])
        sampling, none = runner.sampler.sampling_states, self._on_device([0], torch.int32)
        self.gather_blocks(slots, 1)
        self._last[slot] = last
        for piece in tokens.split(runner.max_num_tokens - 1) if len(tokens) else ():
            edges, stop = np.array([0, len(piece)], np.int32), start + len(piece)
            batch = SimpleNamespace(
                num_reqs=1,
                num_tokens=len(piece),
                num_scheduled_tokens=edges[1:],
                idx_mapping=slots,
                input_ids=piece,
                positions=torch.arange(start, stop, device=runner.device),
                query_start_loc=self._on_device(edges, torch.int32),
                query_start_loc_np=edges,
                seq_lens=self._on_device([stop], torch.int32),
                seq_lens_cpu_upper_bound=torch.tensor([stop], dtype=torch.int32, device="cpu"),
                decode_graph_eligible=False,
            )
            self._propose(
                *(batch, None, None, None, None, none, none, self._last),
                *(self._states.next_prefill_tokens, sampling.temperature.gpu, sampling.seeds.gpu),
                num_speculative_tokens=1,
            )
            start = stop

    def _on_device(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return async_tensor_h2d(np.asarray(values), self._runner.device, dtype)
