"""Opens a link between two nodes of a pool. The one that is called decides whom it lets in."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import Annotated, Literal

import iroh
import msgspec

from p2p.transport.endpoint import Endpoint, id_at
from p2p.transport.greeting import BadGreeting, read_message, write_greeting
from p2p.transport.link import Connections
from p2p.transport.meeting import ANSWER_S, BROKEN
from p2p.transport.options import RING_CONNECTIONS, LinkError
from p2p.transport.peers import Peer, printable

log = logging.getLogger(__name__)

MAX_CALLERS = 512  # at once, that have not yet been let in

# A member's link with its leader; one that carries steps to the next stage; or one for weights.
Purpose = Literal["member", "steps", "side"]
_Short = Annotated[str, msgspec.Meta(max_length=200)]


class Knock(msgspec.Struct):
    """Every version keeps these fields, so that any two can say how they differ."""

    purpose: Purpose
    version: _Short = ""
    name: _Short = ""
    secret: bytes = b""
    call: _Short = ""  # the same on each of a link's connections
    number: int = 0  # which of them this is


class _Answer(msgspec.Struct):
    refusal: Annotated[str, msgspec.Meta(max_length=2000)] | None = None


class Refused(LinkError):
    pass


async def call(
    endpoint: Endpoint,
    whom: Callable[[], Peer | None],
    knock: Knock,
    on_trouble: Callable[[str], None],
) -> Connections:
    """Until it answers. Raises Refused, with its words."""

    async def one(number: int, name: str) -> tuple[iroh.Connection, iroh.BiStream]:
        connection, _ = await endpoint.dial(whom, on_trouble)
        async with asyncio.timeout(ANSWER_S):
            stream = await connection.open_bi()
            await write_greeting(stream, msgspec.structs.replace(knock, call=name, number=number))
            answer = await read_message(stream, _Answer)
        if answer.refusal is not None:
            connection.close(0, b"")
            raise Refused(printable(answer.refusal))
        return connection, stream

    while True:
        name, others = secrets.token_hex(8), []
        try:
            first = await one(0, name)
            others = [asyncio.create_task(one(n, name)) for n in range(1, RING_CONNECTIONS)]
            async with asyncio.timeout(2 * ANSWER_S):
                return [first, *await asyncio.gather(*others)]
        except BROKEN as error:
            log.debug("a call ended: %r", error)
            on_trouble("it stopped answering")
            await asyncio.sleep(0.5)
        finally:
            for task in others:
                task.cancel()


class Door:
    def __init__(
        self,
        endpoint: Endpoint,
        objection: Callable[[str, Knock], str | None],
        on_link: Callable[[str, Knock, Connections], None],
    ) -> None:
        """Both take the caller's id, which it has proven."""
        self._objection, self._on_link = objection, on_link
        self._partial: dict[tuple[str, Purpose], tuple[str, dict[int, Connections]]] = {}
        self._callers: dict[asyncio.Task[None], None] = {}
        self._listener = asyncio.create_task(self._listen(endpoint))

    def close(self) -> None:
        for task in (self._listener, *self._callers):
            task.cancel()
        del self._listener
        self._partial.clear()

    async def _listen(self, endpoint: Endpoint) -> None:
        while incoming := await endpoint.inner.accept_next():
            if len(self._callers) >= MAX_CALLERS:
                self._callers.pop(oldest := next(iter(self._callers)))
                oldest.cancel()
            task = asyncio.create_task(self._answer(endpoint, incoming))
            self._callers[task] = None
            task.add_done_callback(lambda done: self._callers.pop(done, None))

    async def _answer(self, endpoint: Endpoint, incoming: iroh.Incoming) -> None:
        connection = None
        try:
            async with asyncio.timeout(ANSWER_S):
                if (connection := await endpoint.accept(incoming)) is None:
                    return
                stream = await connection.accept_bi()
                caller, knock = id_at(connection), await read_message(stream, Knock)
                if not 0 <= knock.number < RING_CONNECTIONS:
                    raise BadGreeting("it numbers its connections wrongly")
                refusal = self._objection(caller, knock)
                await write_greeting(stream, _Answer(refusal))
                if refusal is not None:
                    await connection.closed()
                    return
            opened, connection = [(connection, stream)], None
            self._gather(caller, knock, opened)
        except BROKEN as error:
            log.debug("a call ended: %r", error)
        finally:
            if connection:
                connection.close(0, b"")

    def _gather(self, caller: str, knock: Knock, opened: Connections) -> None:
        key = caller, knock.purpose
        if self._partial.get(key, [None])[0] != knock.call:
            self._partial[key] = knock.call, {}
        connections = self._partial[key][1]
        connections[knock.number] = opened
        if len(connections) == RING_CONNECTIONS:
            del self._partial[key]
            self._on_link(caller, knock, [connections[n][0] for n in range(RING_CONNECTIONS)])
