"""vLLM's scheduler, made to spread its requests over the steps in flight."""

from typing import TYPE_CHECKING, Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

if TYPE_CHECKING:
    from p2p.engine.executor import RingExecutor


class RingScheduler(Scheduler):
    """Left alone, vLLM puts every ready request into one step, and the stages take turns."""

    ring: "RingExecutor"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_budget: int = self.max_num_scheduled_tokens

    def should_schedule(self) -> bool:
        ring = self.ring
        # A result that is already back goes first, so that its requests can join the next step.
        if ring.steps_in_flight and (
            ring.steps_in_flight >= ring.pacer.depth or ring.result_is_back or not self._has_work()
        ):
            return False
        return bool(super().should_schedule())

    def _has_work(self) -> bool:
        running, waiting = self.get_request_counts()
        can_admit = waiting > 0 and running < self.max_num_active_reqs
        return can_admit or any(r.num_computed_tokens < r.num_tokens for r in self.running)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        pacer = self.ring.pacer
        ready = [r for r in self.running if not r.num_in_flight_tokens and not r.is_prefill_chunk]
        share = pacer.decodes_per_step(len(self.running))
        if len(ready) > share:
            # Those held back last time have the highest mark, and go first.
            ready.sort(key=lambda request: -request.next_decode_eligible_step)
            for request in ready[share:]:
                request.next_decode_eligible_step = self.current_step + 2
        for request in ready[:share]:
            request.next_decode_eligible_step = 0

        if self.scheduler_config.enable_chunked_prefill:
            # A hybrid model's prompts can be cut only between blocks.
            prefill = max(pacer.prefill_per_step(self._token_budget), self.block_size)
            decodes = min(len(ready), share)
            self.max_num_scheduled_tokens = min(self._token_budget, decodes + prefill)
        return super().schedule(throttle_prefills)
