import asyncio
import json
import socket
import time

import pytest

from p2p.transport import endpoint, meeting
from p2p.transport.greeting import VERSION
from p2p.transport.peers import Peer
from tests.transport.by_hand import ask, calling
from tests.transport.stages import assert_linked, eventually, free_ports, ring_options, seed_id


@pytest.fixture(autouse=True)
def short_linger(monkeypatch):
    monkeypatch.setattr(meeting, "LINGER_S", 2)


def test_one_stage_alone_needs_no_peer(start, home):
    assert_linked([start(rank=0, world_size=1)])
    assert not home.exists()


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (2, 1, 0), (1, 2, 0), (3, 0, 4, 2, 1)])
def test_stages_that_know_only_the_next_meet_in_any_order(start, order):
    ring, stages = ring_options(len(order)), []
    for rank in order:
        stages.append(start(**ring[rank]))
        time.sleep(0.1)
    assert_linked(stages)


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_a_peer_may_be_at_a_host_name_or_an_ipv6_address(start, host):
    assert_linked([start(**fields) for fields in ring_options(2, host=host)])


def test_every_stage_may_be_given_the_same_list(start):
    ring = ring_options(4)
    everyone = ",".join(ring[rank - 1]["peers"] for rank in range(4))
    assert_linked([start(**fields | {"peers": everyone}) for fields in ring])


def test_waiting_stages_say_what_they_wait_for_even_past_a_restart(start, caplog):
    ring = ring_options(3)
    first, second = start(**ring[0]), start(**ring[1])
    eventually(lambda: "rank 0 is waiting for rank 1 to reach rank 2" in caplog.text)
    eventually(lambda: f"rank 1 is waiting for rank 2 ({seed_id(2)[:10]} at 127." in caplog.text)
    second.stop()
    assert "closed before the stages had met" in second.error()
    assert_linked([first, start(**ring[2]), start(**ring[1] | {"port": 0})])


def test_the_join_timeout_names_the_missing_stage_and_the_trouble(start):
    stage = start(**ring_options(2, host="no-such-node.invalid")[0], join_timeout_s=0.7)
    assert "gave up after 0.7 s of waiting for rank 1" in stage.error()
    assert "'no-such-node.invalid' does not resolve" in stage.error()


def test_a_port_in_use_is_named(start, monkeypatch):
    monkeypatch.setattr(endpoint, "PORT_WAIT_S", 0.2)
    fields = ring_options(2)[0]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind(("0.0.0.0", fields["port"]))
        error = start(**fields).error()
    assert f"UDP port {fields['port']}" in error and "IROH_PORT" in error


def test_a_pipeline_can_run_again_on_the_same_ports_and_keys(start, spawn):
    ring = ring_options(2)
    # In processes, because now and then iroh keeps a closed endpoint's port until its process ends.
    earlier = [spawn(**fields) for fields in ring]
    for stage in earlier:
        stage.expect("joined")
    assert [stage.finish() for stage in earlier] == [0, 0]
    assert_linked([start(**fields) for fields in ring])


def test_records_of_an_earlier_run_do_not_keep_stages_apart(start, tmp_path, caplog):
    folder = tmp_path / "meet"
    folder.mkdir()
    for rank, port in enumerate(free_ports(6)):
        peer = {"id": seed_id(50 + rank), "addresses": [f"127.0.0.1:{port}"]}
        (folder / f"rank-{rank}.json").write_text(json.dumps({"version": 1, "peer": peer}))
    (folder / "rank-1.json").write_text('{"version": 7}')
    (folder / "rank-3.json").write_text('{"version": 1, "pe')
    stages = [start(rank=rank, world_size=4, rendezvous=folder) for rank in (0, 2)]
    eventually(lambda: "rank-1.json has version 7, not 1" in caplog.text)
    stages += [start(rank=rank, world_size=4, rendezvous=folder) for rank in (3, 1)]
    assert_linked(stages)
    for stage in stages:
        stage.stop()
    assert sorted(path.name for path in folder.iterdir()) == ["rank-4.json", "rank-5.json"]


def test_a_stage_that_is_killed_while_waiting_can_be_started_again(start, spawn, tmp_path, caplog):
    shared = {"world_size": 3, "rendezvous": tmp_path / "meet"}
    first, doomed = start(rank=0, **shared), spawn(rank=1, **shared)
    eventually(lambda: "waiting for rank 1 to reach rank 2" in caplog.text)
    doomed.stop()
    assert_linked([first, start(rank=1, **shared), start(rank=2, **shared)])


def test_a_rendezvous_folder_that_cannot_be_made_is_named(start, tmp_path):
    (tmp_path / "file").touch()
    assert "P2P_RENDEZVOUS" in start(rank=0, world_size=2, rendezvous=tmp_path / "file").error()


def test_two_pipelines_share_a_host_and_a_home_folder(start, tmp_path):
    def pipeline(name):
        return [start(rank=rank, world_size=2, rendezvous=tmp_path / name) for rank in (0, 1)]

    pipelines = [pipeline("a"), pipeline("b")]
    for stages in pipelines:
        assert_linked(stages)


@pytest.mark.parametrize(
    ("size", "rank", "change", "words"),
    [
        (2, 1, {"world_size": 3}, ["WORLD_SIZE differs", "rank 0 has 2", "rank 1 has 3"]),
        (4, 2, {"world_size": 3}, ["WORLD_SIZE differs", "has 4", "rank 2 has 3"]),
        (2, 1, {"rank": 0}, ["two stages have RANK=0", "RANK=1"]),
        (4, 1, {"rank": 3}, ["RANK differs", "RANK="]),
    ],
)
def test_stages_that_disagree_all_stop_with_both_values(start, size, rank, change, words):
    ring = ring_options(size)
    ring[rank] |= change
    for stage in [start(**fields) for fields in ring]:
        assert all(word in stage.error() for word in words), stage.error()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"rank": 0, "world_size": 2}, "two stages have RANK=0"),
        ({"rank": 1, "world_size": 3}, "WORLD_SIZE differs"),
    ],
)
def test_stages_that_disagree_in_one_folder_both_stop(start, tmp_path, other, words):
    stages = [start(rank=0, world_size=2, rendezvous=tmp_path), start(**other, rendezvous=tmp_path)]
    assert all(words in stage.error() for stage in stages)


def test_another_protocol_version_is_told_ours_and_stops_the_stage(start):
    stage = start(**ring_options(2)[1])

    async def call():
        async with calling(stage, seed=0) as (_, connection):
            return (await ask(connection, version=VERSION + 1))[0]

    assert asyncio.run(call()).version == VERSION
    assert f"version differs: rank 1 has {VERSION}, rank 0 has {VERSION + 1}" in stage.error()


def test_a_list_that_is_not_the_ring_stops_every_stage(start):
    ring = ring_options(3)
    ring[0]["peers"] = f"{seed_id(0)},{ring[0]['peers']},{Peer(seed_id(7)).ticket}"
    stages = [start(**fields) for fields in ring]
    assert all(f"lists {seed_id(7)} as rank 2" in stage.error() for stage in stages)


def test_a_wrong_id_for_the_next_stage_is_pointed_out(start, caplog):
    ring = ring_options(2)
    ring[1]["peers"] = ring[1]["peers"].replace(seed_id(0), seed_id(7))
    for fields in ring:
        start(**fields)
    eventually(lambda: f"it says it is rank 0, but that has the id {seed_id(7)}" in caplog.text)
    told = f"rank 0: rank 1 refuses this stage: it knows rank 0 by the id {seed_id(7)}"
    eventually(lambda: told in caplog.text)


def test_a_late_double_gives_up_and_the_pipeline_goes_on(start, monkeypatch):
    monkeypatch.setattr(meeting, "REFUSED_S", 0.2)
    ring = ring_options(2)
    stages = [start(**fields) for fields in ring]
    assert_linked(stages)
    assert "in a running pipeline" in start(**ring[0] | {"seed": 7, "port": 0}).error()
    assert_linked(stages)
