"""vLLM's scheduler, with what a ring needs of its private parts."""

import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class SchedulerBase(Scheduler):
    finished_req_ids: set[str]
    reset_preempted_req_ids: set[str]

    def preempt(self, request: Request) -> None:
        self._preempt_request(request, time.monotonic())

    def empty_step(self) -> SchedulerOutput:
        """With what the stages must hear before they use the blocks that were just given out."""
        step = SchedulerOutput.make_empty()
        step.new_block_ids_to_zero = self._get_new_block_ids_to_zero()
        step.finished_req_ids, self.finished_req_ids = self.finished_req_ids, set()
        step.preempted_req_ids, self.reset_preempted_req_ids = self.reset_preempted_req_ids, set()
        return step

    def record(self, scheduled: SchedulerOutput, output: Any) -> Any:
        """vLLM's own reading of a step's output."""
        return Scheduler.update_from_output(self, scheduled, output)

    def forget_steps_in_flight(self) -> None:
        self._idle_step = None  # It would wait for an empty step, too, to come back.
        for request in self.requests.values():
            request.num_in_flight_tokens = request.num_stale_output_tokens = 0

    def _has_decode_awaiting_cadence(self) -> bool:
        """An empty step is not worth repeating for a parked request: only a result frees one."""
        return False
