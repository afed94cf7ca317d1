"""Ties vLLM's engine core to the ring, and takes it through the loss of a stage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

from p2p.engine import failures, verify
from p2p.engine.executor import RingExecutor
from p2p.link.channel import StageLost
from p2p.ring.recovery import Progress


@contextmanager
def executor_class(config: VllmConfig, ring: RingExecutor | None) -> Iterator[Any]:
    """What to build an engine with, inside this context. One stage runs on vLLM's own executor."""
    try:
        yield Executor.get_class(config) if ring is None else lambda _: ring
    except ValueError as error:
        # The KV cache of every stage is planned here, so this may be another's shortage.
        if ring is not None and failures.is_out_of_memory(error):
            raise failures.out_of_memory(ring.tightest_stage(), str(error)) from None
        raise
    if ring is None and config.speculative_config is not None:
        verify.verify_by_sampling()


def attach(core: EngineCore, ring: RingExecutor | None, progress: Progress) -> None:
    step, progress.is_loading = core.step_fn, False

    def step_alone() -> Any:
        started = time.perf_counter()
        progress.begun += 1
        outcome = step()
        progress.ended += 1
        progress.busy_s += time.perf_counter() - started
        return outcome

    def step_on_ring() -> Any:
        assert ring is not None
        try:
            ring.check_health()
            return step()
        except StageLost:
            _start_requests_again(core)
            ring.restore()
            return {}, False

    core.step_fn = step_alone if ring is None else step_on_ring
    if ring is not None:
        core.scheduler.ring = ring


def _start_requests_again(core: EngineCore) -> None:
    """Forget the steps in flight and all cached KV. Requests keep the tokens that they have."""
    core.batch_queue.clear()
    core.deferred_step = None
    for request in core.scheduler.requests.values():
        request.num_in_flight_tokens = request.num_stale_output_tokens = 0
    core.scheduler.reset_prefix_cache(reset_running_requests=True)
    # Every stage drops all its requests anyway, and these are not for lack of KV cache.
    core.scheduler.forget_preemptions()
