"""vLLM's scheduler, made to spread its requests over the steps in flight."""

import itertools
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from p2p.ring.forecast import Load
from p2p.ring.pacing import max_prompt_tokens_in_flight

if TYPE_CHECKING:
    from p2p.engine.executor import RingExecutor

# vLLM passes over a request at once if its `next_decode_eligible_step` is ahead. A decoding request
# has this there, plus the step that it was last in, until its turn comes.
_PARKED = 1 << 60
# The queue is read no further than this many times what may be in flight.
_LOOKAHEAD = 2


class RingScheduler(Scheduler):
    """Left alone, vLLM puts every ready request into one step, and the stages take turns."""

    ring: "RingExecutor"
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_budget: int = self.max_num_scheduled_tokens
        self._most_prompt_tokens = max_prompt_tokens_in_flight(self._token_budget)
        self._tokens_each = 1.0

    def ready_requests(self) -> list[Request]:
        """Those past their prompt whose last token is back."""
        return [r for r in self.running if not r.num_in_flight_tokens and not r.is_prefill_chunk]

    def should_schedule(self) -> bool:
        ring = self.ring
        ring.begin_turn()
        if not super().should_schedule():
            return False
        if not ring.steps_in_flight:
            return True
        load, has_prompts = self._load()
        pace = ring.pacer.plan(load)
        has_prompts = has_prompts and self._chunk(pace.chunk) > 0
        ready = len(self.ready_requests())
        return pace.sends(ring.steps_in_flight, ready, has_prompts, ring.result_is_back)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        pace = self.ring.pacer.plan(self._load()[0])
        ready = sorted(self.ready_requests(), key=attrgetter("next_decode_eligible_step"))
        chosen = ready[: pace.takes(len(ready))]
        for request in chosen:
            request.next_decode_eligible_step = 0
        decodes = len(chosen) + sum(len(request.spec_token_ids) for request in chosen)
        if chosen:
            self._tokens_each += (decodes / len(chosen) - self._tokens_each) / pace.depth
        if self.scheduler_config.enable_chunked_prefill:
            tokens = decodes + self._chunk(pace.chunk)
            self.max_num_scheduled_tokens = min(self._token_budget, tokens)

        output = super().schedule(throttle_prefills)
        for id_ in output.num_scheduled_tokens:
            request = self.requests[id_]
            parked = _PARKED + self.current_step
            request.next_decode_eligible_step = 0 if request.is_prefill_chunk else parked
        return output

    def _has_decode_awaiting_cadence(self) -> bool:
        """An empty step is not worth repeating for a parked request: only a result frees one."""
        return False

    def _chunk(self, wanted: int) -> int:
        """The prompt tokens that the next step may hold."""
        # A hybrid model's prompts can be cut only between blocks.
        chunk: int = min(max(wanted, self.block_size), self._token_budget)
        fits = self.ring.prompt_tokens_in_flight + chunk <= self._most_prompt_tokens
        return chunk if fits else 0

    def _load(self) -> tuple[Load, bool]:
        """What there is to do, and whether any of it is a prompt that could be sent now."""
        begun = [r for r in self.running if r.is_prefill_chunk]
        sent = max(self.ring.prompt_tokens_in_flight, sum(r.num_computed_tokens for r in begun))
        unsent = sum(r.num_tokens - r.num_computed_tokens for r in begun)

        running, waiting = self.get_request_counts()
        places = max(self.max_num_active_reqs - running, 0)
        room = self.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size
        for request in itertools.islice(self.waiting, places):
            room -= request.num_tokens
            if room < 0 or unsent > _LOOKAHEAD * self._most_prompt_tokens:
                break
            unsent += request.num_tokens
        load = Load(
            running - len(begun), round(self._tokens_each, 1), unsent, sent if unsent else 0
        )
        return load, bool(begun or (waiting and places))
