import asyncio
import struct

import iroh
import pytest

from p2p.transport import meeting
from p2p.transport.greeting import MAX_GREETING_BYTES, read_greeting
from p2p.transport.peers import Peer
from tests.transport.by_hand import STRANGER, ask, calling
from tests.transport.stages import assert_linked, ring_options, seed_id


def test_before_the_ring_closes_a_stranger_gets_the_roster_and_changes_nothing(start):
    ring = ring_options(2)
    stage = start(**ring[1])

    async def call():
        async with calling(stage, STRANGER) as (_, connection):
            for claim in (
                {"link": True},
                {"world_size": 5},
                {"version": 99},
                {"rank": 1},
                {"fault": "stop"},
                {"roster": [Peer(seed_id(STRANGER)), Peer(seed_id(1))], "link": True},
            ):
                answer, _ = await ask(connection, **claim)
                assert [peer.id for peer in answer.roster] == [seed_id(1)]
                assert not answer.link and not answer.fault

    asyncio.run(call())
    assert_linked([start(**ring[0]), stage])


def test_after_the_ring_closes_a_stranger_is_refused(start, caplog):
    stages = [start(**fields) for fields in ring_options(2)]
    assert_linked(stages)

    async def call():
        async with calling(stages[1], STRANGER) as (_, connection):
            answer, _ = await ask(connection, link=True, fault="stop")
            assert answer.refused and not answer.link and not answer.roster
            await connection.closed()

    asyncio.run(call())
    assert "refused a caller that is not on the roster" in caplog.text
    assert_linked(stages)


def test_a_second_holder_of_a_stages_key_cannot_take_its_link_or_stop_the_pipeline(start):
    stages = [start(**fields) for fields in ring_options(2)]
    assert_linked(stages)

    async def call():
        async with calling(stages[1], seed=0) as (_, connection):
            answer, _ = await ask(connection, link=True, fault="stop")
            assert answer.refused and not answer.link

    asyncio.run(call())
    assert stages[1].events.empty()


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<I", 5) + b"\xff{[\x00]",
        struct.pack("<I", 500) + b"{",
        struct.pack("<I", MAX_GREETING_BYTES + 1),
        struct.pack("<I", 100_005) + b'{"a":' + b"[" * 100_000,
    ],
    ids=["garbled", "truncated", "oversized", "nested"],
)
def test_a_bad_greeting_ends_the_call_and_nothing_else(start, data):
    ring = ring_options(2)
    stage = start(**ring[1])

    async def call():
        async with calling(stage, STRANGER) as (_, connection):
            stream = await connection.open_bi()
            with pytest.raises(iroh.IrohError):
                await stream.send().write_all(data)
                await stream.send().finish()
                await read_greeting(stream)

    asyncio.run(call())
    assert_linked([start(**ring[0]), stage])


def test_idle_strangers_make_way_for_the_real_stage(start, monkeypatch):
    monkeypatch.setattr(meeting, "MAX_CALLERS", 3)
    ring = ring_options(2)
    stage = start(**ring[1])

    async def crowd():
        async with calling(stage, STRANGER) as (endpoint, first):
            peer = Peer(seed_id(1), (f"127.0.0.1:{stage.options.port}",))
            await ask(first)
            idle = [await endpoint.dial(lambda: peer, print) for _ in range(4)]
            await asyncio.wait_for(first.closed(), meeting.ANSWER_S / 2)
            await asyncio.to_thread(assert_linked, [start(**ring[0]), stage])
            assert idle[-1][0].close_reason() is None

    asyncio.run(crowd())
