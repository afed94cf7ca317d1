import asyncio
import inspect
import mmap
import os
import random
import sys
import threading
from array import array

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from iroh import iroh_ffi

from p2p.transport.frames import (
    HEADER,
    MAX_EARLY_BYTES,
    MAX_FRAME_BYTES,
    Assembly,
    Piece,
    cut,
    room_for,
)
from p2p.transport.mesh import CLOSED_CLEANLY
from p2p.transport.options import LinkError
from tests.transport.by_hand import header, linked_as_rank_0
from tests.transport.stages import assert_linked, eventually, ring_options

NOISE = random.Random(0).randbytes(1_600_000)


@pytest.fixture
def pair(start):
    stages = [start(**fields) for fields in ring_options(2)]
    assert_linked(stages)
    return stages


@given(st.lists(st.lists(st.integers(1, 100_000), max_size=4), max_size=5), st.randoms())
def test_pieces_in_any_order_and_some_of_them_twice_give_each_frame_once_in_order(frames, chance):
    sent, pieces, assembly, taken = [], [], Assembly(), []
    for number, sizes in enumerate(frames):
        parts = [memoryview(NOISE)[at : at + size] for at, size in enumerate(sizes)]
        sent.append(b"".join(parts))
        pieces += map(b"".join, cut(number, parts, sum(sizes), chance.randint(1, 5)))
    pieces += chance.sample(pieces, len(pieces) // 2)
    chance.shuffle(pieces)
    for data in pieces:
        piece = Piece.unpack(data[: HEADER.size])
        if (place := assembly.place_of(piece, 0)) is not None:
            place[:] = data[HEADER.size :]
        assembly.add(piece)
        taken += (bytes(frame.data) for frame in iter(assembly.take, None))
    assert taken == sent


def test_frames_that_come_early_are_held_up_to_a_limit_which_never_stops_the_next_one():
    assembly, size = Assembly(), MAX_EARLY_BYTES // 2 + 1
    assembly.place_of(Piece(1, size, 0, 100), 0)
    assert [assembly.has_room_for(Piece(n, size, 1, 100)) for n in range(3)] == [True, True, False]


def test_a_header_alone_takes_no_memory_for_a_large_frame():
    before = psutil.Process().memory_info().rss
    frame = room_for(MAX_FRAME_BYTES)
    frame[:4] = b"some"
    assert psutil.Process().memory_info().rss - before < MAX_FRAME_BYTES / 20


def test_parts_of_any_size_and_type_arrive_as_one_writable_frame(pair):
    big, floats = os.urandom(3_000_001), array("f", range(100_000))
    sent = [(), (b"",), (b"a", b"", bytearray(b"b")), (b"x", big, memoryview(floats)), (b"end",)]
    for parts in sent:
        pair[0].mesh.send(1, *parts)
    frames = [pair[1].next_event()[1] for _ in sent]
    assert list(map(bytes, frames)) == [b"".join(parts) for parts in sent]
    assert not any(frame.readonly for frame in frames)
    ours, theirs = pair[0].mesh.status(1), pair[1].mesh.status(0)
    assert ours.sent_bytes == theirs.received_bytes > len(big) and ours.queued_bytes == 0


def test_frames_from_several_threads_stay_whole_and_in_each_threads_order(pair):
    def frames(name):
        return [bytes([name, count]) * (1 + count**3 % 200_000) for count in range(100)]

    def send(name):
        for frame in frames(name):
            pair[0].mesh.send(1, frame[:1], frame[1:])

    for name in range(4):
        threading.Thread(target=send, args=(name,)).start()
    arrived = [bytes(pair[1].next_event()[1]) for _ in range(400)]
    for name in range(4):
        assert [frame for frame in arrived if frame[0] == name] == frames(name)


def test_closing_delivers_what_is_queued_and_only_the_peer_hears_of_it(pair):
    first, second = pair
    for _ in range(4):
        first.mesh.send(1, bytes(5_000_000))
    first.mesh.close()
    first.mesh.close()
    assert [len(second.next_event()[1]) for _ in range(4)] == [5_000_000] * 4
    assert second.next_event() == (0, CLOSED_CLEANLY)
    second.mesh.send(0, b"dropped")
    first.mesh.send(1, b"dropped")
    second.mesh.close()
    assert first.events.empty() and second.events.empty()


def test_a_callback_may_close_the_mesh(start):
    ring = ring_options(2)
    first, second = start(**ring[0]), start(**ring[1], on_frame=lambda *_: second.mesh.close())
    first.joining.result()
    first.mesh.send(1, b"bye")
    assert first.next_event() == (1, CLOSED_CLEANLY)


def test_a_frame_that_the_receiver_rejects_ends_the_link_with_its_reason(start):
    def reject(rank, frame):
        raise ValueError("no such message")

    ring = ring_options(2)
    first, second = start(**ring[0]), start(**ring[1], on_frame=reject)
    first.joining.result()
    first.mesh.send(1, b"nonsense")
    assert "no such message" in second.next_event()[1]
    assert "no such message" in first.next_event()[1]


def test_an_oversized_frame_is_refused_at_the_sender_and_the_link_goes_on(pair):
    with pytest.raises(LinkError, match="over the limit"):
        pair[0].mesh.send(1, b"x", memoryview(mmap.mmap(-1, MAX_FRAME_BYTES)))
    assert_linked(pair)


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (header(100, 1) + b"short", "truncated"),
        (header(100)[:3], "truncated"),
        (header(MAX_FRAME_BYTES + 1, 1), "oversized"),
        (b"GET / HTTP/1.1\r\nHost: somewhere\r\n", "garbled"),
        (header(4, 1, pieces=0) + b"none", "garbled"),
        (header(4, 1, number=1) + b"past", "garbled"),
        (header(4, 1, 0, 2) + b"ab" + header(6, 1, 1, 2) + b"cde", "garbled"),
    ],
)
def test_a_bad_frame_ends_the_link_after_the_good_ones(start, data, fault):
    ring = ring_options(2)
    stage = start(**ring[1])

    async def misbehave():
        async with linked_as_rank_0(stage, ring[0]) as connections:
            stream = await connections[0].open_uni()
            await stream.write_all(header(4) + b"good" + data)
            if fault == "truncated":
                await stream.finish()
            await asyncio.to_thread(eventually, lambda: stage.events.qsize() == 2)

    asyncio.run(misbehave())
    assert stage.next_event() == (0, b"good")
    assert f"{fault} frame" in stage.next_event()[1]
    assert stage.events.empty()


def test_sending_runs_no_python_for_each_byte(pair):
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    pair[0].mesh.send(1, bytes(100_000))
    sys.settrace(before)
    assert pair[0].mesh.status(1).queued_bytes == 0, "the caller's thread did not do the copying"
    assert len(lines) < 1000


def test_irohs_own_write_still_copies_byte_by_byte():
    """Once this fails, measure whether p2p/transport/calls.py is still worth having."""
    assert "for i, byte in" in inspect.getsource(iroh_ffi._UniffiRustBufferBuilder.write)
