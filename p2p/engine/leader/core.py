"""Ties vLLM's engine core to the ring, and takes it through the loss of a stage."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

from p2p.engine import failures
from p2p.engine.compat import verify
from p2p.engine.leader import limits
from p2p.engine.leader.executor import RingExecutor
from p2p.engine.leader.trials import Trials
from p2p.engine.stage import kv_room
from p2p.protocol.recovery import Progress
from p2p.transport.channel import StageLost

log = logging.getLogger(__name__)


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
    limits.enforce()
    progress.is_loading = False
    core.step_fn = _timed(core.step_fn, progress) if ring is None else _on(ring, core, progress)


def _timed(step: Callable[[], Any], progress: Progress) -> Callable[[], Any]:
    def step_alone() -> Any:
        started = time.perf_counter()
        progress.begun += 1
        outcome = step()
        progress.ended += 1
        progress.busy_s += time.perf_counter() - started
        return outcome

    return step_alone


def _on(ring: RingExecutor, core: EngineCore, progress: Progress) -> Callable[[], Any]:
    core.scheduler.ring = ring
    step, trials = core.step_fn, Trials(core.scheduler)
    _fit_kv_cache(core, ring)

    def step_on_ring() -> Any:
        try:
            ring.check_health()
            return step()
        except StageLost:
            in_flight = ring.requests_in_flight
            _start_requests_again(core)
            died = ring.restore()
            _fit_kv_cache(core, ring)
            errors = trials.stages_died(died, in_flight) if died else {}
            if errors:
                progress.blamed_at = ring.meter.steps
            return errors, False

    return step_on_ring


def _fit_kv_cache(core: EngineCore, ring: RingExecutor) -> None:
    pool = core.scheduler.kv_cache_manager.block_pool
    planned = len(pool.blocks)
    blocks = min([planned, *ring.calls.kv_blocks.values()])
    if blocks == pool.num_gpu_blocks:
        return
    kv_room.resize(pool, blocks)
    if blocks < planned:
        log.warning(
            "rank %d has less room for KV cache: going on with %d blocks in place of %d",
            *(ring.tightest_stage(), blocks, planned),
        )


def _start_requests_again(core: EngineCore) -> None:
    """Forget the steps in flight and all cached KV. Requests keep the tokens that they have."""
    core.batch_queue.clear()
    # The scheduler would wait for an empty step, too, to leave that queue.
    core.deferred_step = core.scheduler._idle_step = None
    for request in core.scheduler.requests.values():
        request.num_in_flight_tokens = request.num_stale_output_tokens = 0
    core.scheduler.reset_prefix_cache(reset_running_requests=True)
    # Every stage drops all its requests anyway, and these are not for lack of KV cache.
    core.scheduler.forget_preemptions()
