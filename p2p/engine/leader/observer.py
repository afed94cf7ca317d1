"""Reads a running engine's state, from another thread than the engine's."""

import socket
import time
from typing import Any, TypeVar

from p2p.engine import usage
from p2p.engine.leader.context import Leader
from p2p.engine.leader.executor import RingExecutor
from p2p.protocol.messages import Report
from p2p.protocol.status import HopStatus, RingStatus, StageStatus, State
from p2p.protocol.wire import MAX_NAME_CHARS
from p2p.shards.plan import layers_of

T = TypeVar("T")


class Observer:
    def __init__(self, leader: Leader, core: Any) -> None:
        self._ring, self._progress, self._core = leader.ring, leader.progress, core
        self._executor: RingExecutor | None = core.ring
        self._model = leader.config.model_config.served_model_name
        self._split = leader.split
        if self._executor is None:
            self._machine = socket.gethostname()[:MAX_NAME_CHARS], usage.device_name(leader.config)

    def now(self, is_draining: bool) -> RingStatus:
        ring, core, executor = self._ring, self._core, self._executor
        loss, is_linked = (ring.loss, ring.plan is not None) if ring else (None, True)
        state: State = "draining" if is_draining else "ready"
        if loss is not None:
            state = "rejoining" if is_linked else "broken"
        lost = loss.culprit if loss is not None and not is_linked else None
        running, waiting = core.scheduler.get_request_counts()
        split = ring.joined.split if ring and ring.joined else self._split
        layers = [layers_of(split, rank) for rank in range(len(split))]
        return RingStatus(
            model=self._model,
            at_s=time.monotonic(),
            state=state,
            reason="" if loss is None else loss.reason,
            stages=[self._stage(rank, each, rank != lost) for rank, each in enumerate(layers)],
            hops=self._hops(executor, len(split), lost) if executor and len(split) > 1 else [],
            steps=executor.meter.steps if executor else self._progress.ended,
            steps_in_flight=executor.steps_in_flight if executor else min(running, 1),
            generated_tokens=core.generated_tokens,
            request_trips=core.request_trips,
            running=running,
            waiting=waiting,
            recoveries=ring.recoveries if ring else 0,
        )

    def _stage(self, rank: int, layers: range, reachable: bool) -> StageStatus:
        scheduler, executor = self._core.scheduler, self._executor
        if executor is None:
            report = Report(*self._machine, len(scheduler.running), *usage.peak_memory())
            report.block_bytes = scheduler.kv_cache_config.max_stage_bytes_per_block
        else:
            report = _at(executor.ring.reports, rank, Report())
        size = report.block_bytes * scheduler.kv_cache_manager.block_pool.num_gpu_blocks
        return StageStatus(
            rank=rank,
            first_layer=layers[0],
            last_layer=layers[-1],
            host=report.host,
            device=report.device,
            reachable=reachable,
            busy_s=_at(executor.meter.busy_s, rank, 0) if executor else self._progress.busy_s,
            requests=report.requests,
            kv_used_bytes=round(scheduler.get_kv_cache_usage() * size),
            kv_bytes=size,
            peak_bytes=report.peak_bytes,
            peak_device_bytes=report.peak_device_bytes,
        )

    def _hops(self, executor: RingExecutor, stages: int, lost: int | None) -> list[HopStatus]:
        hops = []
        for source in range(stages):
            report, target = _at(executor.ring.reports, source, Report()), (source + 1) % stages
            hop = HopStatus(source, target, "direct" if report.direct else "relayed", report.rtt_s)
            if lost in (source, target):
                hop.path = "down"
            hop.sent_bytes = _at(executor.meter.sent_bytes, source, 0)
            hop.bytes_per_s = report.bytes_per_s or None
            hops.append(hop)
        return hops


def _at(values: list[T], rank: int, otherwise: T) -> T:
    """While a pool changes its cut, the lists differ in length."""
    return values[rank] if rank < len(values) else otherwise
