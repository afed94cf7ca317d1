import json
import math
import re
import time

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

from p2p.protocol.status import HopStatus, RingStatus, StageStatus
from p2p.serve.metrics import RingCollector
from tests.support.prometheus import MONITORING, running_prometheus

DASHBOARD = json.loads((MONITORING / "grafana/p2p-dashboards/ring.json").read_text())
PEER = 'a peer"} 1\n'
BROKEN = RingStatus(
    "model",
    at_s=1.0,
    state="broken",
    reason=PEER,
    stages=[
        StageStatus(0, 0, 9, busy_s=1.5, kv_used_bytes=10, kv_bytes=40),
        StageStatus(1, 10, 29, host=PEER, device=PEER, reachable=False, busy_s=2.5),
    ],
    hops=[HopStatus(0, 1, "relayed", 0.04, 700, 1e6), HopStatus(1, 0, "down")],
    steps=50,
    generated_tokens=300,
    request_trips=100,
    recoveries=2,
)


def test_a_broken_ring_shows_who_is_lost_and_no_text_of_a_peer():
    statuses = []
    registry = CollectorRegistry(auto_describe=True)
    registry.register(RingCollector(lambda: statuses[-1]))
    statuses.append(BROKEN)
    lines = generate_latest(registry).decode().splitlines()
    assert set(lines) >= {
        'p2p_ring_state{state="broken"} 1.0',
        'p2p_ring_state{state="ready"} 0.0',
        'p2p_stage_up{rank="0"} 1.0',
        'p2p_stage_up{rank="1"} 0.0',
        'p2p_stage_step_seconds_sum{rank="1"} 2.5',
        'p2p_stage_step_seconds_count{rank="1"} 50.0',
        'p2p_stage_kv_used_bytes{rank="0"} 10.0',
        'p2p_link_path{path="down",source="1",target="0"} 1.0',
        'p2p_link_sent_bytes_total{source="0",target="1"} 700.0',
        "p2p_tokens_per_trip_sum 300.0",
        "p2p_tokens_per_trip_count 100.0",
        "p2p_recoveries_total 2.0",
    }
    assert sum(line.startswith("p2p_link_capacity") for line in lines) == 1
    assert not any("a peer" in line for line in lines)


def test_every_metric_is_documented():
    page = (MONITORING.parent / "docs/serve.md").read_text()
    for family in RingCollector(lambda: BROKEN).collect():
        assert re.search(f"`{family.name}(_total)?`", page), family.name


def test_the_provisioning_files_fit_together():
    def load(name):
        return yaml.safe_load((MONITORING / name).read_text())

    [source] = load("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    [provider] = load("grafana/provisioning/dashboards/p2p.yml")["providers"]
    variables = {each["name"]: each for each in DASHBOARD["templating"]["list"]}
    assert variables["datasource"]["current"]["value"] == source["uid"]
    assert source["jsonData"]["timeInterval"] == load("prometheus.yml")["global"]["scrape_interval"]
    folder = provider["options"]["path"].replace("/etc/", "")
    assert (MONITORING / folder / "ring.json").is_file()


@pytest.mark.system
def test_prometheus_scrapes_a_real_ring_and_every_panel_has_data(server, tmp_path):
    instance = server.url.removeprefix("http://")
    queries = [
        target["expr"].replace("$ring", instance).replace("$__rate_interval", "5m")
        for panel in DASHBOARD["panels"]
        if panel["type"] != "row"
        for target in panel["targets"]
        if "$ring" in target["expr"]
    ]
    with running_prometheus(tmp_path, instance) as query:
        server.stream("Count: one, two,", 8).whole()

        def has_data(expression):
            series = query(expression)
            return series and all(math.isfinite(value) for _, value in series)

        tokens = "p2p_generated_tokens_total"
        queries.append(f"{tokens} - min_over_time({tokens}[5m]) >= 8")
        deadline = time.monotonic() + 30
        while queries := [each for each in queries if not has_data(each)]:
            assert time.monotonic() < deadline, queries
            time.sleep(0.2)

        assert [
            labels["instance"] for labels, _ in query('p2p_ring_state{state="ready"} == 1')
        ] == [instance]
        for name in ("busy_seconds_total", "kv_capacity_bytes", "peak_memory_bytes", "up"):
            assert {labels["rank"] for labels, _ in query(f"p2p_stage_{name} > 0")} == {"0", "1"}
        for name in ("rtt_seconds", "sent_bytes_total", 'path{path="direct"}'):
            assert {labels["source"] for labels, _ in query(f"p2p_link_{name} > 0")} == {"0", "1"}
