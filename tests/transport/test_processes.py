"""Stages as processes: killed, frozen, interrupted, at a terminal, and watched by strace."""

import asyncio
import re
import shutil
import signal
import time

import pytest

from p2p.transport.greeting import VERSION, Greeting
from p2p.transport.peers import Peer
from tests.support.console import Console
from tests.transport.by_hand import answer, calling, open_link
from tests.transport.stages import assert_linked, eventually, ring_options, seed_id

DNS_PORT = 53
# iroh has no switch for these: it looks for the default route with a `connect` that sends nothing
# (port 1), and for a router on the local network by UPnP and NAT-PMP.
LOCAL_PORTS = {1, 1900, 5351}


def joined(spawn, size, **fields):
    stages = [spawn(**options | fields) for options in ring_options(size)]
    for stage in stages:
        stage.expect("joined")
    return stages


def test_both_neighbours_name_a_stage_that_was_killed(spawn):
    first, doomed, last = joined(spawn, 3, silence_timeout_s=1.5)
    doomed.process.kill()
    for stage in (first, last):
        assert stage.expect("lost")["rank"] == 1
    assert first.ask("echo", 2, 10)["same"]
    assert first.finish() == last.finish() == 0


def test_a_held_gil_is_no_death_at_either_end(spawn):
    first, second = joined(spawn, 2, silence_timeout_s=1.5)
    assert first.ask("echo", 1, 3_000_000)["same"]
    time.sleep(0.5)
    second.tell("hold_gil", 2.2)
    second.expect("holding")
    first.tell("echo", 1, 3_000_000)
    second.expect("released")
    assert first.expect("echo")["same"]
    assert first.ask("echo", 1, 10)["same"]
    assert second.events.empty()


def test_stages_that_were_suspended_together_do_not_blame_each_other(spawn):
    stages = joined(spawn, 2, silence_timeout_s=1.5)
    for order, pause_s in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0.3)):
        for stage in stages:
            stage.process.send_signal(order)
        time.sleep(pause_s)
    assert stages[0].ask("echo", 1, 10)["same"]


def test_a_stage_that_dies_before_all_links_are_up_ends_the_others_wait(start):
    ring = ring_options(3)
    stage = start(**ring[1])

    async def link_and_vanish():
        roster = [Peer(seed_id(seed)) for seed in (2, 0, 1)]
        async with (
            calling(stage, seed=2, port=ring[2]["port"]) as (last, _),
            calling(stage, seed=0) as (first, connection),
        ):
            answering = asyncio.create_task(answer(last, Greeting(VERSION, 2, 3, roster)))
            await open_link(first, stage, connection, world_size=3)
            await asyncio.sleep(0.1)
            connection.close(0, b"")
            await asyncio.to_thread(stage.error)
            answering.cancel()

    asyncio.run(link_and_vanish())
    assert re.match("rank 0 .* before all stages had met", stage.error())


def test_ctrl_c_while_waiting_exits_and_withdraws_the_record(spawn, tmp_path):
    stage = spawn(rank=0, world_size=2, rendezvous=tmp_path / "meet")
    eventually((tmp_path / "meet/rank-0.json").exists)
    stage.process.send_signal(signal.SIGINT)
    assert stage.finish() == 130
    assert "Traceback" not in stage.log.read_text()
    assert not list((tmp_path / "meet").iterdir())


def test_with_no_peer_and_no_terminal_the_error_says_what_to_set(spawn):
    message = spawn(rank=0, world_size=2, seed=0).expect("error")["message"]
    assert "Set IROH_PEER_ID to rank 1's id" in message and seed_id(0) in message


def at_console(spawn, piped_stdin=False, **fields):
    console = Console()
    pipe = ["sh", "-c", 'exec 9<&0; echo a prompt | "$@"', "sh"] if piped_stdin else []
    return console, spawn(prefix=[*console.prefix, *pipe], world_size=2, relay="off", **fields)


def test_stages_meet_by_tickets_pasted_at_their_terminals(spawn):
    first, stage = at_console(spawn, piped_stdin=True, rank=0)
    second, _ = at_console(spawn, rank=1)
    own, other = first.ticket(), second.ticket()
    for typed, cause in (("oops", "not a stage's id"), (own, "this stage's own ticket")):
        first.paste(typed)
        complaint = first.wait_for(f".*{cause}.*\n")
        assert "IROH_" not in complaint
    first.paste(other)
    second.paste(own)
    stage.expect("joined")
    assert stage.ask("echo", 1, 10)["same"]


@pytest.mark.parametrize(("key", "status"), [("\x03", 130), ("\x04", 1)], ids=["ctrl-c", "ctrl-d"])
def test_the_question_can_be_left(spawn, key, status):
    console, stage = at_console(spawn, rank=0)
    console.wait_for("Paste")
    console.type(key)
    assert stage.finish() == status
    assert "Traceback" not in stage.log.read_text()


def strace(output):
    assert shutil.which("strace"), "the `strace` program is missing: apt install strace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "-qq", "-s", "0", "-e", calls, "-o", str(output)]


def ports_called(output):
    return set(map(int, re.findall(r"sin6?_port=htons\((\d+)\)", output.read_text())))


@pytest.mark.system
def test_with_the_relay_off_a_stage_calls_no_name_server_and_no_relay(start, spawn, tmp_path):
    ring = ring_options(2)
    far = Peer(seed_id(1), (f"127.0.0.1:{ring[1]['port']}",), "https://relay.invalid")
    start(**ring[1])
    stage = spawn(prefix=strace(tmp_path / "calls"), **ring[0] | {"peers": far.ticket})
    stage.expect("joined")
    time.sleep(1)
    assert stage.finish() == 0
    assert ports_called(tmp_path / "calls") - LOCAL_PORTS == {ring[1]["port"]}


@pytest.mark.system
def test_by_default_a_bare_id_is_looked_up_and_the_stage_keeps_waiting(spawn, tmp_path):
    fields = {"rank": 0, "world_size": 2, "seed": 0, "peers": seed_id(1), "join_timeout_s": 1.5}
    stage = spawn(prefix=strace(tmp_path / "calls"), **fields)
    assert "gave up after 1.5 s of waiting for rank 1" in stage.expect("error")["message"]
    assert stage.finish() == 1
    assert DNS_PORT in ports_called(tmp_path / "calls")


def test_addresses_serve_when_the_default_relays_are_out_of_reach(start):
    assert_linked([start(**fields | {"relay": None}) for fields in ring_options(2)])
