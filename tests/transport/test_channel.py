"""How a ring of three ends, over real links."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from p2p.transport.channel import Channel, RingBroken

from p2p.protocol.messages import Abort, Call, Finish, Plan, ProtocolError, Reply, encode
from p2p.transport.options import LinkOptions


@pytest.fixture
def ring(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        options = [LinkOptions(rank, 3, rendezvous=tmp_path) for rank in range(3)]
        channels = [stack.enter_context(Channel(each, lambda _: None)) for each in options]
        list(threads.map(Channel.join, channels))
        yield channels


def assert_all_stop(ring, words):
    for channel in ring:
        with pytest.raises(RingBroken, match=words):
            channel.receive(Finish)


def test_a_good_end_is_no_failure_for_a_rank_whose_neighbour_leaves_first(ring):
    for channel in ring:
        if channel.rank > 0:
            channel.receive(Finish)
        channel.__exit__(None, None, None)
        channel.check()


def test_a_garbled_message_stops_every_rank_and_names_its_sender(ring):
    ring[1]._mesh.send(2, encode(Finish())[0], b"\xc1garbled")
    assert_all_stop(ring, "rank 1 sent rank 2 a bad message")


def test_only_rank_0_may_make_calls(ring):
    ring[2].send(1, Call("load", b""))
    assert_all_stop(ring, "rank 2 may not send rank 1 a Call")


def test_a_message_out_of_turn_is_refused(ring):
    ring[1].send(0, Reply(b""))
    with pytest.raises(ProtocolError, match="rank 1 sent a Reply message out of turn"):
        ring[0].receive(Plan)


def test_a_long_wait_says_what_it_is_for(ring, monkeypatch, caplog):
    monkeypatch.setattr("p2p.transport.channel.REMIND_S", 0.01)
    caplog.set_level("INFO", "p2p")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(ring[1].receive, Plan, waiting_for="rank 0 to load")
        deadline = time.monotonic() + 10
        while "waiting for rank 0 to load" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        ring[0].send(1, Plan((1, 1, 1)))
        assert waiting.result().message == Plan((1, 1, 1))
    assert "waiting for rank 0 to load" in caplog.text


def test_a_peers_reason_cannot_drive_the_terminal(ring):
    ring[1].send(0, Abort("rank 1 \x1b[2Jfailed"))
    assert_all_stop(ring, r"^rank 1  \[2Jfailed$")
