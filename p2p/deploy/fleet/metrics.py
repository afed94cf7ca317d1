"""A fleet's status as Prometheus metrics. `/metrics` needs no key, so it quotes no error."""

from collections import Counter
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, get_args

from prometheus_client.core import Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from p2p.deploy.fleet.overview import EventKind, Outcome, ReplicaState, Status
from p2p.serve.metrics import families

_FLEET = (
    ("wanted", "fleet_replicas_wanted", "Replicas that the load calls for."),
    ("max_replicas", "fleet_replicas_max", "The most replicas that the fleet starts."),
    ("queued", "fleet_requests_queued", "Requests that wait for a replica."),
    ("retries", "fleet_retries_total", "Times that a request was sent again."),
    ("crashes", "fleet_crashes_in_a_row", "Crashes since a new replica last ran steadily."),
    ("device_s", "fleet_device_seconds_total", "Device time that replicas have held."),
    ("always_on_device_s", "fleet_always_on_device_seconds_total", "The same for max_replicas."),
)
_REPLICA = (
    ("requests", "fleet_replica_requests", "Requests open on the replica."),
    ("kv_use", "fleet_replica_kv_use", "Share of its KV cache in use."),
)


class FleetCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield from families(_FLEET, (), {(): status})
        yield from families(_REPLICA, ("replica",), {(r.name,): r for r in status.replicas})
        states = Counter(replica.state for replica in status.replicas)
        yield from _counted("replicas", "Replicas.", "state", ReplicaState, states)
        events, outcomes = status.event_counts, status.outcomes
        yield from _counted("events_total", "Scaling events.", "kind", EventKind, events)
        yield from _counted("requests_total", "Requests that ended.", "outcome", Outcome, outcomes)
        yield SummaryMetricFamily(
            "p2p_fleet_wait_seconds",
            "Time that a request waits for a replica.",
            count_value=status.dispatched,
            sum_value=status.waited_s,
        )


def _counted(
    name: str, text: str, label: str, values: Any, counts: Mapping[Any, int]
) -> Iterator[Metric]:
    """With a zero for each value that has not come up, so that its first rise shows."""
    parts = {(value,): SimpleNamespace(count=counts.get(value, 0)) for value in get_args(values)}
    return families((("count", f"fleet_{name}", text),), (label,), parts)
