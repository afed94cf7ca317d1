"""vLLM's scheduler, with what a ring needs of its private parts."""

import math
import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request, RequestStatus

_BY_POSITION = FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager


def _allocate_only_at_edges(caches: Any, block_size: int) -> None:
    """A token in the middle of a block needs nothing, which vLLM takes long to find out."""
    allocate, none = caches.allocate_slots, caches.empty_kv_cache_blocks

    def allocate_slots(request: Request, tokens: int, *args: Any, **options: Any) -> Any:
        is_inside = 0 < request.num_computed_tokens % block_size < block_size - tokens
        is_running = request.status is RequestStatus.RUNNING
        if is_inside and is_running and not options.get("num_lookahead_tokens"):
            return none
        return allocate(request, tokens, *args, **options)

    caches.allocate_slots = allocate_slots


class SchedulerBase(Scheduler):
    finished_req_ids: set[str]
    reset_preempted_req_ids: set[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        caches = self.kv_cache_manager
        managers = caches.coordinator.single_type_managers
        # A recurrent state is not: it cannot go back, and its blocks change at other times.
        self.kv_is_by_position = all(type(each) in _BY_POSITION for each in managers)
        if self.kv_is_by_position:
            sizes = (each.block_size for each in managers)
            _allocate_only_at_edges(caches, math.gcd(caches.block_pool.hash_block_size, *sizes))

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
