"""A ring's status as Prometheus metrics. `/metrics` needs no key, so no peer's text goes there."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

import msgspec
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from p2p.protocol.status import OUTCOMES, HopStatus, PoolStatus, RingStatus, State

_PATHS = get_args(HopStatus.__annotations__["path"])

# A field of the status, its metric and the help text. A name that ends in `_total` is a counter.
_RING = (
    ("steps", "steps_total", "Steps that have gone round the ring."),
    ("steps_in_flight", "steps_in_flight", "Steps on their way round the ring."),
    ("generated_tokens", "generated_tokens_total", "Tokens generated."),
    ("running", "requests_running", "Requests that are being answered."),
    ("waiting", "requests_waiting", "Requests that wait for their turn."),
    ("recoveries", "recoveries_total", "Times that the ring has formed again after a break."),
)
_STAGE = (
    ("reachable", "stage_up", "1 if the stage is reachable."),
    ("first_layer", "stage_first_layer", "The stage's first layer."),
    ("last_layer", "stage_last_layer", "The stage's last layer."),
    ("busy_s", "stage_busy_seconds_total", "Time spent computing."),
    ("requests", "stage_requests", "Requests whose state the stage holds."),
    ("kv_used_bytes", "stage_kv_used_bytes", "KV cache in use."),
    ("kv_bytes", "stage_kv_capacity_bytes", "Size of the KV cache."),
    ("peak_bytes", "stage_peak_memory_bytes", "Peak memory of the stage's process."),
    ("peak_device_bytes", "stage_peak_device_memory_bytes", "Peak device memory; 0 on a CPU."),
)
_LINK = (
    ("rtt_s", "link_rtt_seconds", "Round trip between the two stages."),
    ("sent_bytes", "link_sent_bytes_total", "Bytes sent, without the transport's headers."),
    ("bytes_per_s", "link_capacity_bytes_per_second", "What the link can carry, once measured."),
)
_POOL = (("expelled", "members_expelled_total", "Members that audits have removed."),)
_MEMBER = (("is_suspect", "member_suspect", "1 while it is checked again after a failed audit."),)


class RingCollector(Collector):
    def __init__(self, latest: Callable[[], RingStatus]) -> None:
        self._latest = latest

    def describe(self) -> list[Metric]:
        # Without this, registering would collect, perhaps before there is a status.
        return []

    def collect(self) -> Iterator[Metric]:
        status = self._latest()
        stages = {(str(stage.rank),): stage for stage in status.stages}
        links = {(str(hop.source), str(hop.target)): hop for hop in status.hops}
        yield from families(_RING, (), {(): status})
        yield from families(_STAGE, ("rank",), stages)
        yield from families(_LINK, ("source", "target"), links)

        state = GaugeMetricFamily("p2p_ring_state", "1 for the ring's state.", labels=["state"])
        for name in get_args(State):
            state.add_metric([name], status.state == name)
        yield state

        path = GaugeMetricFamily(
            "p2p_link_path", "1 for the link's path.", labels=["source", "target", "path"]
        )
        for ends, hop in links.items():
            for name in _PATHS:
                path.add_metric([*ends, name], hop.path == name)
        yield path

        step = SummaryMetricFamily("p2p_stage_step_seconds", "Time for a step.", labels=["rank"])
        for rank, stage in stages.items():
            step.add_metric(rank, status.steps, stage.busy_s)
        yield step

        yield SummaryMetricFamily(
            "p2p_tokens_per_trip",
            "Tokens that a request gets from one trip round the ring.",
            count_value=status.request_trips,
            sum_value=status.generated_tokens,
        )


class AuditCollector(Collector):
    """A member goes by the start of its id, since it chose its name."""

    def __init__(self, pool_file: Path | None) -> None:
        self._pool_file = pool_file

    def collect(self) -> Iterator[Metric]:
        if self._pool_file is None or not self._pool_file.exists():
            return
        pool = msgspec.json.decode(self._pool_file.read_bytes(), type=PoolStatus)
        members = {(each.id[:10],): each for each in pool.members if not each.is_leader}
        yield from families(_POOL, (), {(): pool})
        yield from families(_MEMBER, ("member",), members)
        audits = CounterMetricFamily(
            "p2p_member_audits_total", "A member's audits.", labels=["member", "outcome"]
        )
        for (label,), member in members.items():
            for outcome in OUTCOMES:
                audits.add_metric([label, outcome], getattr(member.audits, outcome))
        yield audits


def families(
    table: tuple[tuple[str, str, str], ...], labels: tuple[str, ...], parts: dict
) -> Iterator[Metric]:
    for field, name, text in table:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"p2p_{name}", text, labels=labels)
        for label_values, part in parts.items():
            if (value := getattr(part, field)) is not None:
                family.add_metric(label_values, value)
        yield family
