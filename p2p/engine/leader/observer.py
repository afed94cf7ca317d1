"""Reads a running engine's state, from another thread than the engine's."""

import itertools
import socket
import time
from typing import Any

from p2p.engine import usage
from p2p.engine.leader.context import Leader
from p2p.engine.leader.executor import RingExecutor
from p2p.protocol.messages import MAX_NAME_CHARS, Report
from p2p.protocol.status import HopStatus, RingStatus, StageStatus, State


class Observer:
    def __init__(self, leader: Leader, core: Any) -> None:
        self._ring, self._progress, self._core = leader.ring, leader.progress, core
        self._executor: RingExecutor | None = core.ring
        self._model = leader.config.model_config.served_model_name
        self._edges = [0, *itertools.accumulate(leader.split)]
        stages = core.scheduler.kv_cache_config.pipeline_stages
        self._block_bytes = [stage.bytes_per_block for stage in stages]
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
        ranks = range(len(self._block_bytes))
        return RingStatus(
            model=self._model,
            at_s=time.monotonic(),
            state=state,
            reason="" if loss is None else loss.reason,
            stages=[self._stage(rank, rank != lost) for rank in ranks],
            hops=[self._hop(executor, rank, lost) for rank in ranks] if executor else [],
            steps=executor.meter.steps if executor else self._progress.ended,
            steps_in_flight=executor.steps_in_flight if executor else min(running, 1),
            generated_tokens=core.generated_tokens,
            request_trips=core.request_trips,
            running=running,
            waiting=waiting,
            recoveries=ring.recoveries if ring else 0,
        )

    def _stage(self, rank: int, reachable: bool) -> StageStatus:
        scheduler, executor = self._core.scheduler, self._executor
        if executor is None:
            report = Report(*self._machine, len(scheduler.running), *usage.peak_memory())
        else:
            report = executor.ring.reports[rank]
        size = self._block_bytes[rank] * scheduler.kv_cache_manager.block_pool.num_gpu_blocks
        return StageStatus(
            rank=rank,
            first_layer=self._edges[rank],
            last_layer=self._edges[rank + 1] - 1,
            host=report.host,
            device=report.device,
            reachable=reachable,
            busy_s=executor.meter.busy_s[rank] if executor else self._progress.busy_s,
            requests=report.requests,
            kv_used_bytes=round(scheduler.get_kv_cache_usage() * size),
            kv_bytes=size,
            peak_bytes=report.peak_bytes,
            peak_device_bytes=report.peak_device_bytes,
        )

    def _hop(self, executor: RingExecutor, source: int, lost: int | None) -> HopStatus:
        report = executor.ring.reports[source]
        target = (source + 1) % executor.ring.stages
        return HopStatus(
            source,
            target,
            "down" if lost in (source, target) else "direct" if report.direct else "relayed",
            report.rtt_s,
            executor.meter.sent_bytes[source],
            report.bytes_per_s or None,
        )
