"""The last stage's side of speculation: runs vLLM's speculator when rank 0 asks for drafts."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import PIN_MEMORY, async_tensor_h2d
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from p2p.engine.compat.confidence import ConfidentDrafts
from p2p.protocol.messages import Result, Step

_NUM_REJECTED = 6  # its place among the arguments of `propose`, after the batch


class Drafter:
    """Takes the place of the speculator's `propose`, once vLLM has warmed it up.

    Left alone, a speculator runs in every step, even to draft nothing, so that its KV cache has no
    holes. A head must, as it reads that step's hidden states. A separate model needs only the
    tokens, so here it sleeps while drafts do not pay, and reads what it missed when it wakes.
    """

    def __init__(self, runner: Any, asynchronous: bool) -> None:
        self._runner = runner
        self._asynchronous = asynchronous
        self._can_sleep: bool = _can_sleep(runner)
        self._asleep = self._has_slept = False
        self._tokens_read = np.zeros(runner.max_num_reqs, np.int64)  # by slot
        self._new: list[tuple[str, int]] = []
        self._finish: Callable[[Result], None] | None = None
        suits = not asynchronous and ConfidentDrafts.suits(runner.speculator)
        self._confident = ConfidentDrafts(runner.speculator) if suits else None
        self._speculate = runner.speculator.propose
        runner.speculator.propose = self._propose

    def begin(self, step: Step) -> None:
        self._asleep = self._can_sleep and not step.drafts_wanted
        self._new = [(request.id, request.num_computed_tokens) for request in step.new]

    def take(self) -> Callable[[Result], None] | None:
        """After a step's launch: what waits for its drafts, and adds them to its result."""
        finish, self._finish = self._finish, None
        return finish

    def _propose(self, batch: Any, *args: Any, **options: Any) -> torch.Tensor:
        states = self._runner.req_states
        for id_, cached in self._new:
            # After a sleep, blocks in the prefix cache may lack the drafter's part.
            self._tokens_read[states.req_id_to_index[id_]] = 0 if self._has_slept else cached
        if self._asleep:
            self._has_slept = True
            return states.draft_tokens.new_empty(batch.num_reqs, states.draft_tokens.shape[1])

        stopwatch = _Stopwatch(self._asynchronous)
        slots, computed = batch.idx_mapping_np, batch.num_computed_tokens_np
        behind = np.flatnonzero(self._tokens_read[slots] < computed)
        for row in behind:
            self._catch_up(int(slots[row]), int(computed[row]), args, options)
        if len(behind):
            self._gather_blocks(batch.idx_mapping, batch.num_reqs_after_padding)
        self._tokens_read[slots] = computed + batch.num_scheduled_tokens
        drafts, lengths = self._draft(batch, args, options)

        wanted = drafts[:, : max(lengths)]
        on_host = torch.empty(wanted.shape, dtype=wanted.dtype, device="cpu", pin_memory=PIN_MEMORY)
        on_host.copy_(wanted, non_blocking=True)
        stopwatch.stop()

        def finish(result: Result) -> None:
            result.draft_s = stopwatch.wait()
            if on_host.numel():
                result.drafts = [
                    _until_padding(row[:length])
                    for row, length in zip(on_host.tolist(), lengths, strict=True)
                ]

        self._finish = finish
        return drafts

    def _draft(self, batch: Any, args: tuple[Any, ...], options: Any) -> tuple[Any, list[int]]:
        """The drafts, and how many of them each request has."""
        length, confident = options["num_speculative_tokens"], self._confident
        if confident is not None:
            confident.learn(batch, num_sampled=args[_NUM_REJECTED - 2])
            confident.begin(length)
        if confident is None or not length:
            return self._speculate(batch, *args, **options), [length] * batch.num_reqs
        most = {"num_speculative_tokens": self._runner.num_speculative_steps}
        return self._speculate(batch, *args, **options | most), confident.lengths(
            batch.idx_mapping_np
        )

    def _catch_up(self, slot: int, until: int, args: tuple[Any, ...], options: Any) -> None:
        """Give the draft model a request's unread tokens, as if they were pieces of a prompt."""
        runner, device = self._runner, self._runner.device
        slots = async_tensor_h2d([slot], device, torch.int64)
        self._gather_blocks(slots, 1)
        # The speculator adds a token to each piece. The next piece writes over it.
        most = runner.max_num_tokens - 1
        for start in range(int(self._tokens_read[slot]), until, most):
            stop = min(start + most, until)
            edges = np.array([0, stop - start], np.int32)
            piece = SimpleNamespace(
                num_reqs=1,
                num_tokens=stop - start,
                num_scheduled_tokens=edges[1:],
                idx_mapping=slots,
                input_ids=runner.req_states.all_token_ids.gpu[slot, start:stop],
                positions=torch.arange(start, stop, device=device),
                query_start_loc=async_tensor_h2d(edges, device, torch.int32),
                query_start_loc_np=edges,
                seq_lens=async_tensor_h2d([stop], device, torch.int32),
                seq_lens_cpu_upper_bound=torch.tensor([stop], dtype=torch.int32, device="cpu"),
                decode_graph_eligible=False,
            )
            *before, num_rejected = args[:_NUM_REJECTED]
            self._speculate(
                piece,
                *(*before, num_rejected.new_zeros(1), *args[_NUM_REJECTED:]),
                **options | {"num_speculative_tokens": 0},
            )

    def _gather_blocks(self, slots: torch.Tensor, rows: int) -> None:
        """The speculator reads the block tables that were last gathered."""
        runner = self._runner
        before_step = async_tensor_h2d(runner.req_states.num_computed_tokens_np, runner.device)
        runner.block_tables.gather_block_tables(
            slots, num_reqs_padded=rows, num_computed_tokens=before_step
        )


def _can_sleep(runner: Any) -> bool:
    method = runner.speculative_config.method
    if method != "draft_model":
        return bool(method == "ngram")  # rank 0 looks those up
    # A sliding window's old blocks belong to other requests by the time it would write to them.
    layers = runner.get_kv_cache_layer_configs()
    names = runner.speculator.draft_attn_layer_names
    return all(layers[name].manager_cls is FullAttentionManager for name in names)


class _Stopwatch:
    """Times work on the device, which on a GPU ends long after it was launched."""

    def __init__(self, asynchronous: bool) -> None:
        self._asynchronous = asynchronous
        self._started = self._stopped = self._now()

    def _now(self) -> Any:
        if not self._asynchronous:
            return time.perf_counter()
        event = torch.Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def stop(self) -> None:
        self._stopped = self._now()

    def wait(self) -> float:
        if not self._asynchronous:
            return float(self._stopped - self._started)
        self._stopped.synchronize()
        return float(self._started.elapsed_time(self._stopped)) / 1000


def _until_padding(tokens: list[int]) -> list[int]:
    return tokens[: tokens.index(-1)] if -1 in tokens else tokens
