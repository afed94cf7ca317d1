"""Ties vLLM's engine core to the ring, and takes it through the loss of a stage."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

from p2p.engine import failures, kv_room
from p2p.engine.compat import verify
from p2p.engine.leader import limits
from p2p.engine.leader.context import Leader
from p2p.engine.leader.executor import RingExecutor
from p2p.engine.leader.ring import StageLost
from p2p.engine.leader.traces import Traces
from p2p.engine.leader.trials import Trials
from p2p.engine.leader.watchdog import Progress
from p2p.protocol.messages import Pardon, ProtocolError
from p2p.protocol.pool_messages import Pace

log = logging.getLogger(__name__)

_PACE_EVERY_S = 2


@contextmanager
def executor_class(leader: Leader) -> Iterator[Any]:
    """What to build an engine with, inside this context. One stage runs on vLLM's own executor."""
    if leader.ring is None:
        yield Executor.get_class(leader.config)
        if leader.config.speculative_config is not None:
            verify.verify_by_sampling()
        return
    executor = RingExecutor(leader.config, leader.ring, leader.settings)
    try:
        yield lambda _: executor
    except ValueError as error:
        # The KV cache of every stage is planned here, so this may be any stage's shortage.
        if failures.is_out_of_memory(error):
            raise failures.out_of_memory(executor.tightest_stage(), str(error)) from None
        raise


def attach(core: EngineCore, leader: Leader) -> RingExecutor | None:
    limits.enforce()
    if leader.ring is None:
        core.step_fn = _timed(core.step_fn, leader.progress)
        return None
    core.scheduler.executor = executor = core.model_executor
    if leader.settings.audited_share:
        executor.traces = Traces(leader.ring, core)
    executor.finish_starting()
    core.step_fn = _Recovering(core, executor)
    return executor


def _timed(step: Callable[[], Any], progress: Progress) -> Callable[[], Any]:
    def step_alone() -> Any:
        started = time.perf_counter()
        progress.begun += 1
        outcome = step()
        progress.ended += 1
        progress.busy_s += time.perf_counter() - started
        return outcome

    return step_alone


class _Recovering:
    """The engine's step. After a loss it waits for the ring, and requests go on where they were."""

    def __init__(self, core: EngineCore, executor: RingExecutor) -> None:
        self._core, self._executor, self._step = core, executor, core.step_fn
        self._trials = Trials(core.scheduler)
        self._has_worked = True  # since the last request was blamed
        self._answered: set[str] = set()  # since the last loss, until it has worked
        self._metered, self._metered_at = copy.deepcopy(executor.meter), time.monotonic()
        self._fit_kv_cache()

    def __call__(self) -> Any:
        try:
            self._executor.check_health()
            if self._core.scheduler.wait_for_a_window():
                return {}, False
            outputs, has_run = self._step()
        except StageLost:
            return self._recover(), False
        except ProtocolError as error:
            self._executor.ring.lose(error)
            return self._recover(), False
        if self._executor.ring.is_pool and time.monotonic() - self._metered_at > _PACE_EVERY_S:
            self._tell_pace()
        if outputs and not self._has_worked:
            for output in (each for batch in outputs.values() for each in batch.outputs):
                self._has_worked |= output.finished or output.request_id in self._answered
                self._answered.add(output.request_id)
        return outputs, has_run

    def _tell_pace(self) -> None:
        ring, meter, scheduler = self._executor.ring, self._executor.meter, self._core.scheduler
        before, self._metered = self._metered, copy.deepcopy(meter)
        self._metered_at = time.monotonic()
        if (steps := meter.steps - before.steps) and (running := scheduler.running) and ring.joined:
            pace = Pace(
                ring.joined.epoch,
                requests=min(sum(scheduler.get_request_counts()), scheduler.max_num_active_reqs),
                context=sum(request.num_computed_tokens for request in running) / len(running),
                tokens=(meter.tokens - before.tokens) / steps,
                sampled=(meter.sampled - before.sampled) / steps,
                busy_s=[
                    (s - was) / steps for s, was in zip(meter.busy_s, before.busy_s, strict=True)
                ],
            )
            ring.send(0, pace)

    def _recover(self) -> dict[int, Any]:
        core, executor = self._core, self._executor
        in_flight = executor.requests_in_flight
        core.batch_queue.clear()
        core.deferred_step = None
        self._answered.clear()
        core.scheduler.start_requests_again()
        crashed = executor.restore()
        self._metered = copy.deepcopy(executor.meter)
        self._fit_kv_cache()
        errors = self._trials.stages_died(crashed, in_flight) if crashed else {}
        # A stage that has decoded nothing since the last request was blamed is itself at fault.
        if errors and self._has_worked:
            self._has_worked = False
            executor.ring.send(0, Pardon())
        return errors

    def _fit_kv_cache(self) -> None:
        pool = self._core.scheduler.kv_cache_manager.block_pool
        planned = self._core.scheduler.kv_cache_config.num_blocks
        blocks = min(self._executor.calls.kv_blocks.values(), default=planned)
        if blocks == pool.num_gpu_blocks:
            return
        kv_room.resize(pool, blocks)
        if blocks < planned and not self._executor.ring.is_pool:
            log.warning(
                "rank %d has less room for KV cache: going on with %d blocks in place of %d",
                *(self._executor.tightest_stage(), blocks, planned),
            )
