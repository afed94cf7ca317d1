"""Links between hosts of an emulated network."""

import re
import time
from contextlib import contextmanager

import pytest

from p2p.cli.bench.network import Network
from p2p.transport.link import FAILOVER_S
from tests.support import port_forward
from tests.support.relay import running, running_relay
from tests.transport.stages import eventually, seed_id

pytestmark = pytest.mark.system


def pair(spawn, network, address=True, **fields):
    stages = []
    for rank in (0, 1):
        peer = seed_id(1 - rank) + (f"@{network.address(1 - rank)}:4000" if address else "")
        options = {"rank": rank, "world_size": 2, "seed": rank, "peers": peer, "relay": "off"}
        stages.append(spawn(prefix=network.prefix(rank), port=4000, **options | fields))
    for stage in stages:
        stage.expect("joined")
    return stages


def test_hosts_50_ms_apart_link_directly_and_report_the_round_trip(spawn):
    with Network(rtt_s=0.05) as network:
        first, second = pair(spawn, network)
        echo = first.ask("echo", 1, 300_000)
        assert echo["same"] and echo["seconds"] >= 0.05
        status = first.ask("status", 1)
        assert status["direct"] and 0.049 <= status["rtt_s"] < 0.5
        eventually(lambda: first.ask("status", 1)["bytes_per_s"])
        assert "link from rank 0 to rank 1: direct, round trip" in first.log.read_text()
        assert first.finish() == 0
        assert second.expect("lost")["reason"] == "closed its link cleanly"


def test_padding_opens_the_windows_and_more_than_one_connections_worth_is_in_flight(spawn):
    with Network(rtt_s=0.05) as network:
        first, second = pair(spawn, network)
        eventually(lambda: first.ask("status", 1)["window_bytes"] > 300_000)
        network.cut(1)
        first.tell("send", 1, 50_000_000)
        eventually(lambda: first.ask("status", 1)["sent_bytes"] > 30_000_000)
        assert first.ask("status", 1)["queued_bytes"] > 0
        network.restore()
        network.reshape(rtt_s=0)
        assert first.finish() == 0
        assert second.expect("frame")["size"] == 50_000_000


def test_frames_survive_jitter_and_loss(spawn):
    with Network(rtt_s=0.01, jitter_s=0.005, loss=0.03) as network:
        first, _ = pair(spawn, network)
        assert all(first.ask("echo", 1, 20_000)["same"] for _ in range(5))


def test_a_lossy_link_adds_connections_and_gives_them_up_when_it_is_full(spawn):
    def stream_until(condition):
        def is_so():
            assert first.ask("echo", 1, 600_000)["same"]
            return condition(first.ask("status", 1)["connections"])

        eventually(is_so)

    with Network(rtt_s=0.05, loss=0.01) as network:
        first, second = pair(spawn, network)
        stream_until(lambda connections: connections > 8)
        network.reshape(rtt_s=0.05, bits_per_s=4e6)
        stream_until(lambda connections: connections == 4)
        assert first.finish() == 0
        assert second.expect("lost")["reason"] == "closed its link cleanly"


def test_a_frame_that_takes_longer_than_the_silence_timeout_is_no_death(spawn):
    with Network(rtt_s=0.02, bits_per_s=2e6) as network:
        first, second = pair(spawn, network, silence_timeout_s=1.5)
        started = time.monotonic()
        first.tell("send", 1, 600_000)
        assert second.expect("frame")["size"] == 600_000
        assert time.monotonic() - started > 2.4
        assert first.events.empty()


def test_a_short_cut_loses_nothing_and_a_long_one_is_reported_at_both_ends(spawn):
    with Network(rtt_s=0.01) as network:
        first, second = pair(spawn, network, silence_timeout_s=2)
        network.cut(1)
        first.tell("send", 1, 1000)
        time.sleep(0.3)
        assert second.events.empty()
        network.restore()
        assert second.expect("frame")["size"] == 1000
        network.cut(1)
        for stage in (first, second):
            assert stage.expect("lost")["reason"] == "has been silent for 2 s"


def test_bare_ids_meet_through_a_relay_and_go_direct_once_they_can(spawn):
    with (
        Network(hosts=3, rtt_s=0.01) as network,
        running_relay(network.address(2), network.prefix(2)) as url,
    ):
        network.cut(0, 1)
        first, _ = pair(spawn, network, address=False, relay=url, silence_timeout_s=3)
        assert first.ask("echo", 1, 300_000)["same"]
        assert not first.ask("status", 1)["direct"]
        assert "rank 1: relayed, round trip" in first.log.read_text()
        network.restore()
        eventually(lambda: "rank 1: direct, round trip" in first.log.read_text())
        assert first.ask("echo", 1, 300_000)["same"]


@contextmanager
def direct_beside_a_relay(spawn, silence_timeout_s, **relay):
    with (
        Network(hosts=3, rtt_s=0.01) as network,
        running_relay(network.address(2), network.prefix(2), **relay) as url,
    ):
        stages = pair(
            spawn, network, False, relay=f"{url}/?token=t", silence_timeout_s=silence_timeout_s
        )
        for rank, stage in enumerate(stages):
            eventually(lambda: stage.ask("status", 1 - rank)["direct"])  # noqa: B023
        yield network, *stages


@pytest.mark.slow
@pytest.mark.parametrize("ids", ["", f"{seed_id(0)},{seed_id(1)}"], ids=["open", "listed-ids"])
def test_a_link_moves_to_the_relay_when_its_direct_path_dies(spawn, ids):
    """iroh's own pings cross the relay 5 s apart, and often one way alone: too few to count on."""
    with direct_beside_a_relay(spawn, 4, only_id=ids) as (network, first, second):
        network.cut(0, 1)
        assert first.ask("echo", 1, 300_000)["same"]
        eventually(lambda: not first.ask("status", 1)["direct"])
        assert second.events.empty()


def test_a_killed_stage_gets_no_time_to_move_to_the_relay(spawn):
    with direct_beside_a_relay(spawn, 2) as (_, first, second):
        second.process.kill()
        silent_s = re.fullmatch("has been silent for (.*) s", first.expect("lost")["reason"])[1]
        assert float(silent_s) < FAILOVER_S / 2


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [0, 1])
def test_a_forwarded_port_is_used_though_the_relay_answers_first(spawn, hidden):
    with Network(hosts=3) as network:
        network.cut(0, 1)
        router, on_router = network.address(2), network.prefix(2)
        forward = port_forward.__file__, router, network.address(hidden), 4000
        with running_relay(router, on_router) as url, running(*forward, prefix=on_router) as port:
            peers = {hidden: seed_id(1 - hidden), 1 - hidden: f"{seed_id(hidden)}@{router}:{port}"}
            both = {"world_size": 2, "port": 4000, "relay": url}
            stages = [
                spawn(prefix=network.prefix(rank), rank=rank, seed=rank, peers=peers[rank], **both)
                for rank in (0, 1)
            ]
            stages[0].expect("joined")
            eventually(lambda: stages[0].ask("status", 1)["direct"])
