"""vLLM's scheduler, made to spread its requests over the steps in flight.

Nothing here reads all the running or waiting requests: with a thousand of them and twenty steps a
round, that would cost more than the scheduling does.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from p2p.engine.compat.scheduler import SchedulerBase
from p2p.engine.leader.executor import RingExecutor
from p2p.planning.cost import Load
from p2p.planning.pacing import max_prompt_tokens_in_flight
from p2p.protocol.messages import Sampled
from p2p.protocol.speculation import max_logits

# vLLM passes over a request whose `next_decode_eligible_step` is ahead. A decoding request has this
# there until its turn comes.
_PARKED = 1 << 29
# The first few prompts in the queue stand for the rest, up to so many times what may be in flight.
_PROMPTS_READ = 16
_LOOKAHEAD = 2
_SPARE_BLOCKS_A_TOKEN = 2


class RingScheduler(SchedulerBase):
    """Left alone, vLLM puts every ready request into one step, and the stages take turns."""

    executor: RingExecutor
    max_num_scheduled_tokens: int
    running: list[Request]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_budget = self.max_num_scheduled_tokens
        self._max_prompt_tokens = max_prompt_tokens_in_flight(self._token_budget)
        self._max_logits = max_logits(self.scheduler_config.max_num_seqs)
        self._tokens_each = 1.0
        self._begun: dict[str, Request] = {}  # part of whose prompt has left
        self._ready: dict[str, Request] = {}  # whose last token is back, the longest wait first
        self._sampled: dict[str, Sampled] = {}  # which the earlier stages have yet to learn

    def should_schedule(self) -> bool:
        executor = self.executor
        executor.begin_turn()
        if not super().should_schedule():
            return False
        if not executor.steps_in_flight:
            return True
        load = self._load()
        pace = executor.pacer.plan(load)
        has_prompts = load.unsent > 0 and self._chunk(pace.chunk) > 0
        return pace.sends(
            executor.paced_steps, len(self._ready), has_prompts, executor.result_is_back
        )

    def wait_for_a_window(self) -> bool:
        """Between steps. True if it has waited, and the engine is to come back, not block."""
        return False

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        pace = self.executor.pacer.plan(self._load())
        chosen = list(islice(self._ready.values(), pace.takes(len(self._ready))))
        decodes = len(chosen)
        for request in chosen:
            request.next_decode_eligible_step = 0
            if request.spec_token_ids:
                del request.spec_token_ids[max(self._max_logits - decodes, 0) :]
            decodes += len(request.spec_token_ids)
        if chosen:
            self._tokens_each += (decodes / len(chosen) - self._tokens_each) / pace.depth
        if self.scheduler_config.enable_chunked_prefill:
            tokens = decodes + self._chunk(pace.chunk)
            self.max_num_scheduled_tokens = min(self._token_budget, tokens)

        scheduled = self._schedule_among([*chosen, *self._begun.values()], throttle_prefills)
        self._forget([*(scheduled.preempted_req_ids or ()), *scheduled.num_scheduled_tokens])
        parked = self.current_step + _PARKED
        for id_ in scheduled.num_scheduled_tokens:
            request = self.requests[id_]
            request.next_decode_eligible_step = 0 if request.is_prefill_chunk else parked
            if request.is_prefill_chunk:
                self._begun[id_] = request
        # A recurrent state is in its place only once a stage knows which drafts were accepted. The
        # prefix cache already offers it, so this cannot wait for the request's own next step.
        if (
            scheduled.num_scheduled_tokens
            or scheduled.finished_req_ids
            or scheduled.preempted_req_ids
        ):
            scheduled.sampled, self._sampled = self._sampled, {}
        return scheduled

    def _schedule_among(self, due: list[Request], throttle_prefills: bool) -> SchedulerOutput:
        """Hide the parked requests from vLLM's loop, unless it may have to preempt one of them."""
        if self._unused_blocks < _SPARE_BLOCKS_A_TOKEN * self.max_num_scheduled_tokens:
            return super().schedule(throttle_prefills)
        everyone, self.running = self.running, list(due)
        hidden = len(everyone) - len(due)
        self.max_num_active_reqs -= hidden
        try:
            scheduled = super().schedule(throttle_prefills)
        finally:
            self.max_num_active_reqs += hidden
            shown, self.running = self.running, everyone
        if scheduled.preempted_req_ids:
            self.running = [r for r in everyone if r.request_id not in scheduled.preempted_req_ids]
        self.running += shown[len(shown) - len(scheduled.scheduled_new_reqs) :]
        return scheduled

    @property
    def _unused_blocks(self) -> int:
        return int(self.kv_cache_manager.block_pool.get_num_free_blocks())

    def update_from_output(self, scheduled: SchedulerOutput, output: Any) -> Any:
        self._note_sampled(scheduled, output)
        outputs = super().update_from_output(scheduled, output)
        for id_ in scheduled.num_scheduled_tokens:
            request = self.requests.get(id_)
            if (
                request is not None
                and request.status == RequestStatus.RUNNING
                and not (request.num_in_flight_tokens or request.is_prefill_chunk)
            ):
                self._ready[id_] = request
        return outputs

    def _note_sampled(self, scheduled: SchedulerOutput, output: Any) -> None:
        """Before vLLM cuts the tokens short at a stop."""
        drafts = scheduled.scheduled_spec_decode_tokens
        for id_, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            request = self.requests.get(id_)
            if tokens and request is not None and not request.num_stale_output_tokens:
                self._sampled[id_] = Sampled(tokens[:], len(drafts.get(id_, ())) + 1 - len(tokens))

    def start_requests_again(self) -> None:
        """Forget the steps in flight and all cached KV. Requests keep the tokens that they have."""
        self.forget_steps_in_flight()
        self.reset_prefix_cache(reset_running_requests=True)
        # Every stage drops all its requests anyway, and these are not for lack of KV cache.
        self._forget(self.reset_preempted_req_ids)
        self.reset_preempted_req_ids.clear()

    def _forget(self, ids: Iterable[str]) -> None:
        for id_ in ids:
            if self._ready.pop(id_, None) is None:
                self._begun.pop(id_, None)

    def _chunk(self, wanted: int) -> int:
        """The prompt tokens that the next step may hold."""
        # A hybrid model's prompts can be cut only between blocks.
        chunk: int = min(max(wanted, self.block_size), self._token_budget)
        fits = self.executor.prompt_tokens_in_flight + chunk <= self._max_prompt_tokens
        return chunk if fits else 0

    def _load(self) -> Load:
        # Those that ended or were preempted since the last step.
        self._forget([*self.finished_req_ids, *self.reset_preempted_req_ids])
        begun = self._begun.values()
        unsent = sum(r.num_tokens - r.num_computed_tokens for r in begun) + self._admissible()
        sent = max(self.executor.prompt_tokens_in_flight, sum(r.num_computed_tokens for r in begun))
        decoding = len(self.running) - len(begun)
        return Load(decoding, round(self._tokens_each, 1), unsent, sent if unsent else 0)

    def _admissible(self) -> int:
        """About how many waiting tokens have a place and KV blocks. vLLM has the last word."""
        count = min(len(self.waiting), self.max_num_active_reqs - len(self.running))
        if count <= 0:
            return 0
        sizes = [request.num_tokens for request in islice(self.waiting, min(count, _PROMPTS_READ))]
        room: int = self._unused_blocks * self.block_size
        if sizes[0] > room:
            return 0
        most = max(sizes[0], _LOOKAHEAD * self._max_prompt_tokens)
        return int(min(sum(sizes) * count // len(sizes), room, most))
