"""The last stage's side of speculation: runs vLLM's speculator when rank 0 asks for drafts."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from p2p.engine.compat.confidence import ConfidentDrafts
from p2p.engine.compat.draft_model import DraftPasses
from p2p.protocol.messages import Result, Step

_NUM_SAMPLED = 4  # its place among the arguments of `propose`, after the batch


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
        self._new: list[tuple[str, int]] = []
        self._finish: Callable[[Result], None] | None = None
        suits = not asynchronous and ConfidentDrafts.suits(runner.speculator)
        self._confident = ConfidentDrafts(runner.speculator) if suits else None
        self._speculate = runner.speculator.propose
        runner.speculator.propose = self._propose
        self._passes = DraftPasses(runner, self._speculate)
        self._tokens_read = self._passes.tokens_read
        is_model = runner.speculative_config.method == "draft_model"
        self.model = self._passes if is_model and self._can_sleep else None  # for trees

    def begin(self, step: Step) -> None:
        self._asleep = self._can_sleep and not step.drafts_wanted
        self._has_slept |= self._asleep and not step.is_window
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
            return states.draft_tokens.new_empty(batch.num_reqs, states.draft_tokens.shape[1])

        stopwatch = _Stopwatch(self._asynchronous)
        slots, computed = batch.idx_mapping_np, batch.num_computed_tokens_np
        behind = np.flatnonzero(self._tokens_read[slots] < computed)
        for row in behind:
            self._passes.catch_up(int(slots[row]), int(computed[row]))
        if len(behind):
            self._passes.gather_blocks(batch.idx_mapping, batch.num_reqs_after_padding)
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
            confident.learn(batch, num_sampled=args[_NUM_SAMPLED])
            confident.begin(length)
        if confident is None or not length:
            return self._speculate(batch, *args, **options), [length] * batch.num_reqs
        most = {"num_speculative_tokens": self._runner.num_speculative_steps}
        return self._speculate(batch, *args, **options | most), confident.lengths(
            batch.idx_mapping_np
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
