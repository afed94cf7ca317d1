"""Frames that are dealt over several connections and streams, on real iroh."""

import asyncio
import random
import zlib

import pytest

from p2p.transport import widening
from p2p.transport.mesh import CLOSED_CLEANLY
from p2p.transport.options import RING_CONNECTIONS, LinkOptions
from p2p.transport.streams import STREAMS, TURN_BYTES
from tests.transport.by_hand import (
    STRANGER,
    ask,
    call,
    calling,
    header,
    linked_as_rank_0,
    playing_rank_0,
)
from tests.transport.stages import assert_linked, eventually, ring_options


@pytest.fixture
def against(start):
    """Runs `play(stage, connections)` as rank 0, and returns rank 1."""

    def against(play):
        ring = ring_options(2)
        stage = start(**ring[1])

        async def run():
            async with linked_as_rank_0(stage, ring[0]) as connections:
                await play(stage, connections)

        asyncio.run(run())
        return stage

    return against


async def send(connection, data):
    stream = await connection.open_uni()
    await stream.write_all(data)
    return stream


async def events(stage, count):
    await asyncio.to_thread(eventually, lambda: stage.events.qsize() >= count)


def test_frames_of_all_sizes_keep_their_order_over_every_stream_and_up_to_a_close(start):
    ring, chance, sums = ring_options(2), random.Random(0), []
    first = start(**ring[0])
    second = start(**ring[1], on_frame=lambda _, frame: sums.append(zlib.crc32(frame)))
    first.joining.result()
    noise = memoryview(chance.randbytes(18_000_000))
    sizes = [int(2 ** chance.uniform(0, 22)) for _ in range(400)] + [17_000_000, 1]
    assert sum(sizes) > 2 * RING_CONNECTIONS * STREAMS * TURN_BYTES
    frames = [noise[at : at + size] for at, size in enumerate(sizes)]
    for frame in frames:
        first.mesh.send(1, frame)
    first.mesh.close()
    assert second.next_event() == (0, CLOSED_CLEANLY)
    assert sums == list(map(zlib.crc32, frames))


def test_a_link_that_closes_just_where_a_turn_ends_closes_cleanly(start):
    first, second = (start(**fields) for fields in ring_options(2))
    first.joining.result()
    for _ in range(TURN_BYTES // 1024):
        first.mesh.send(1, bytes(1024 - len(header(0))))
    first.mesh.close()
    *frames, last = (second.next_event()[1] for _ in range(TURN_BYTES // 1024 + 1))
    assert {len(frame) for frame in frames} == {1024 - len(header(0))} and last == CLOSED_CLEANLY


def test_a_stalled_piece_holds_back_later_frames_until_its_double_comes_by_another_way(against):
    async def play(stage, connections):
        first, second = header(4, 0, 0, 2) + b"ab", header(4, 0, 1, 2) + b"cd"
        kept = [await send(connections[0], first + header(5, 1) + b"later")]
        kept.append(await send(connections[1], second[:-1]))
        await asyncio.sleep(0.3)
        assert stage.events.empty()
        kept.append(await send(connections[2], second))
        await events(stage, 2)
        await kept[1].write_all(b"!" + header(4, 2) + b"last")
        await events(stage, 3)

    stage = against(play)
    assert [stage.next_event()[1] for _ in range(3)] == [b"abcd", b"later", b"last"]


def test_only_the_other_end_of_a_link_can_add_a_connection_to_it(start):
    stages = [start(**fields) for fields in ring_options(2)]
    assert_linked(stages)
    tag = stages[1].mesh._links[0]._heartbeat.tag

    async def intrude():
        async with calling(stages[1], STRANGER) as (endpoint, connection):
            address = f"127.0.0.1:{stages[1].options.port}"
            return await widening.call(endpoint.inner, connection.remote_id(), address, tag)

    assert asyncio.run(intrude()) is None
    assert_linked(stages)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("finish", "truncated frame"), ("reset", "dropped its link"), ("close", "given up")],
)
def test_a_connection_that_fails_within_a_frame_ends_the_link(against, fault, words):
    async def play(stage, connections):
        kept = [await send(connections[0], header(4, 0, 0, 2) + b"ab")]
        kept.append(await send(connections[1], header(4, 0, 1, 2) + b"c"))
        if fault == "close":
            connections[1].close(0, b"given up")
        else:
            await (kept[1].finish() if fault == "finish" else kept[1].reset(0))
        await events(stage, 1)

    stage = against(play)
    assert words in stage.next_event()[1]
    assert stage.events.empty()


def test_an_idle_connection_that_closes_ends_the_link(against):
    async def play(stage, connections):
        connections[-1].close(0, b"given up")
        await events(stage, 1)

    assert "given up" in against(play).next_event()[1]


def test_a_caller_may_start_its_connections_again_but_not_skip_one(start):
    ring = ring_options(2)
    stage = start(**ring[1])

    async def play():
        async with (
            calling(stage, ring[0]["seed"], ring[0]["port"]) as (endpoint, abandoned),
            playing_rank_0(endpoint, stage, ring[0]),
        ):
            while not (await ask(abandoned, link=True))[0].link:
                await asyncio.sleep(0.02)
            connections = [await call(endpoint, stage) for _ in range(RING_CONNECTIONS)]
            assert not (await ask(connections[2], link=True, number=2))[0].link
            for number, connection in enumerate(connections):
                assert (await ask(connection, link=True, number=number))[0].link
            kept = await send(connections[0], header(5) + b"hello")
            await events(stage, 1)
            await kept.finish()

    asyncio.run(play())
    assert stage.next_event() == (0, b"hello")


def test_both_ends_give_only_links_between_neighbours_several_connections(start):
    counts = {
        (rank, other): LinkOptions(rank, 4).connections_to(other)
        for rank in range(4)
        for other in LinkOptions(rank, 4).linked_ranks
    }
    assert {pair for pair, count in counts.items() if count == 1} == {(0, 2), (2, 0)}
    stages = [start(**fields) for fields in ring_options(4)]
    assert_linked(stages)
    stages[0].mesh.send(2, bytes(3_000_000))
    assert len(stages[2].next_event()[1]) == 3_000_000
