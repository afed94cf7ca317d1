"""A caller that speaks to a stage on raw iroh, so that it can say what a stage never would."""

import asyncio
from contextlib import asynccontextmanager

from p2p.transport.endpoint import Endpoint
from p2p.transport.frames import Piece
from p2p.transport.greeting import VERSION, Greeting, read_greeting, write_greeting
from p2p.transport.identity import key_from_seed
from p2p.transport.options import RING_CONNECTIONS, LinkOptions
from p2p.transport.peers import Peer
from tests.transport.stages import PATIENCE_S, seed_id

STRANGER = 999


def header(size, frame=0, number=0, pieces=1):
    return Piece(frame, size, number, pieces).pack()


async def call(endpoint, stage):
    peer = Peer(seed_id(stage.options.seed), (f"127.0.0.1:{stage.options.port}",))
    return (await endpoint.dial(lambda: peer, print))[0]


@asynccontextmanager
async def calling(stage, seed, port=0):
    """Yields our endpoint, and a connection to the stage."""
    options = LinkOptions(0, 2, relay="off", port=port)
    endpoint = await Endpoint.bind(options, key_from_seed(seed))
    try:
        async with asyncio.timeout(PATIENCE_S):
            yield endpoint, await call(endpoint, stage)
    finally:
        await endpoint.inner.close()


async def ask(connection, rank=0, world_size=2, version=VERSION, **fields):
    stream = await connection.open_bi()
    await write_greeting(stream, Greeting(version, rank, world_size, **fields))
    return await read_greeting(stream), stream


async def answer(endpoint, greeting):
    """Give one answer to every question of the next caller."""
    connection = await (await (await endpoint.inner.accept_next()).accept()).connect()
    while True:
        stream = await connection.accept_bi()
        await read_greeting(stream)
        await write_greeting(stream, greeting)


async def open_link(endpoint, stage, connection, **fields):
    """Each connection with its greeting's stream, which ends when it is dropped."""
    while not (reply := await ask(connection, link=True, **fields))[0].link:
        await asyncio.sleep(0.02)
    link = [(connection, reply[1])]
    for number in range(1, RING_CONNECTIONS):
        connection = await call(endpoint, stage)
        link.append((connection, (await ask(connection, link=True, number=number, **fields))[1]))
    return link


@asynccontextmanager
async def playing_rank_0(endpoint, stage, fields):
    """Meanwhile `stage`, which is rank 1 of 2, finds the ring closed."""
    roster = [Peer(seed_id(fields["seed"])), Peer(seed_id(stage.options.seed))]
    answering = asyncio.create_task(answer(endpoint, Greeting(VERSION, 0, 2, roster)))
    try:
        yield
    finally:
        answering.cancel()
        await asyncio.gather(answering, return_exceptions=True)


@asynccontextmanager
async def linked_as_rank_0(stage, fields):
    """Join `stage`, and yield the link's connections."""
    async with calling(stage, fields["seed"], fields["port"]) as (endpoint, connection):
        async with playing_rank_0(endpoint, stage, fields):
            link = await open_link(endpoint, stage, connection)
        await asyncio.wrap_future(stage.joining)
        yield [connection for connection, _ in link]
