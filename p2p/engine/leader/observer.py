"""Reads a running engine's state, from another thread than the engine's."""

import itertools
import time
from typing import TYPE_CHECKING, Any

from p2p.engine.leader.executor import RingExecutor
from p2p.engine.stage import usage
from p2p.engine.stage.kv_room import kv_bytes
from p2p.protocol.messages import Report
from p2p.protocol.status import HopStatus, RingStatus, StageStatus, State

if TYPE_CHECKING:
    from p2p.node.rank import Leader

_UNHEARD = Report("", "", 0, 0, 0)


class Observer:
    def __init__(self, leader: "Leader", core: Any, ring: RingExecutor | None) -> None:
        self._channel, self._progress = leader.channel, leader.watchdog.progress
        self._core, self._ring = core, ring
        self._model = leader.config.model_config.served_model_name
        self._edges = [0, *itertools.accumulate(leader.split)]
        kv = core.scheduler.kv_cache_config
        if ring is None:
            self._block_bytes = [kv_bytes(kv) // kv.num_blocks]
            device = usage.device_name(leader.config)
            leader.watchdog.describe = lambda: Report(
                "", device, len(core.scheduler.running), *usage.peak_memory()
            )
        else:
            self._block_bytes = ring.calls.kv_block_bytes

    def now(self, is_draining: bool) -> RingStatus:
        channel, core, ring = self._channel, self._core, self._ring
        loss, is_linked = channel.loss, channel.is_linked
        state: State = "draining" if is_draining else "ready"
        if loss is not None:
            state = "rejoining" if is_linked else "broken"
        lost = loss.culprit if loss is not None and not is_linked else None
        running, waiting = core.scheduler.get_request_counts()
        ranks = range(channel.stages)
        return RingStatus(
            model=self._model,
            at_s=time.monotonic(),
            state=state,
            reason="" if loss is None else loss.reason,
            stages=[self._stage(rank, rank != lost) for rank in ranks],
            hops=[self._hop(ring, rank, lost) for rank in ranks] if ring else [],
            steps=ring.meter.steps if ring else self._progress.ended,
            steps_in_flight=ring.steps_under_way if ring else min(running, 1),
            generated_tokens=core.generated_tokens,
            request_trips=core.request_trips,
            running=running,
            waiting=waiting,
            recoveries=channel.recoveries,
        )

    def _stage(self, rank: int, reachable: bool) -> StageStatus:
        report = self._channel.reports.get(rank, _UNHEARD)
        scheduler = self._core.scheduler
        size = self._block_bytes[rank] * scheduler.kv_cache_manager.block_pool.num_gpu_blocks
        return StageStatus(
            rank=rank,
            first_layer=self._edges[rank],
            last_layer=self._edges[rank + 1] - 1,
            host=report.host,
            device=report.device,
            reachable=reachable,
            busy_s=self._ring.meter.busy_s[rank] if self._ring else self._progress.busy_s,
            requests=report.requests,
            kv_used_bytes=round(scheduler.get_kv_cache_usage() * size),
            kv_bytes=size,
            peak_bytes=report.peak_bytes,
            peak_device_bytes=report.peak_device_bytes,
        )

    def _hop(self, ring: RingExecutor, source: int, lost: int | None) -> HopStatus:
        report = self._channel.reports.get(source, _UNHEARD)
        target = (source + 1) % self._channel.stages
        return HopStatus(
            source,
            target,
            "down" if lost in (source, target) else "direct" if report.direct else "relayed",
            report.rtt_s,
            ring.meter.sent_bytes[source],
            report.bytes_per_s or None,
        )
