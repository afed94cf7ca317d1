"""vLLM's scheduler, with what a ring needs of its private parts."""

import time

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class SchedulerBase(Scheduler):
    def preempt(self, request: Request) -> None:
        self._preempt_request(request, time.monotonic())

    def forget_steps_in_flight(self) -> None:
        self._idle_step = None  # It would wait for an empty step, too, to come back.
        for request in self.requests.values():
            request.num_in_flight_tokens = request.num_stale_output_tokens = 0

    def _has_decode_awaiting_cadence(self) -> bool:
        """An empty step is not worth repeating for a parked request: only a result frees one."""
        return False
