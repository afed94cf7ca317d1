"""Adds a connection to a link that is up. Only the link's other end can: it alone knows the tag."""

import asyncio
import secrets
import struct
from collections.abc import Callable

import iroh

ALPN = b"p2p-vllm/lane"
_TAG = struct.Struct("<Q")
_YES = b"y"
_ANSWER_S = 10


class Widening:
    """One for each endpoint."""

    def __init__(self) -> None:
        self._links: dict[tuple[bytes, int], Callable[[iroh.Connection], None]] = {}

    def expect(self, peer: iroh.EndpointId, take: Callable[[iroh.Connection], None]) -> int:
        """Returns the tag to tell the peer."""
        tag = 1 + secrets.randbits(63)
        self._links[peer.to_bytes(), tag] = take
        return tag

    def forget(self, peer: iroh.EndpointId, tag: int) -> None:
        del self._links[peer.to_bytes(), tag]

    async def answer(self, connection: iroh.Connection) -> None:
        """Raises what a call that breaks does."""
        async with asyncio.timeout(_ANSWER_S):
            stream = await connection.accept_bi()
            (tag,) = _TAG.unpack(await stream.recv().read_exact(_TAG.size))
            key = connection.remote_id().to_bytes(), tag
            if key in self._links:
                await stream.send().write_all(_YES)
        if take := self._links.get(key):
            take(connection)
        else:
            connection.close(0, b"")


async def call(
    endpoint: iroh.Endpoint, peer: iroh.EndpointId, address: str, tag: int
) -> iroh.Connection | None:
    """By the direct path that the link already has."""
    try:
        async with asyncio.timeout(_ANSWER_S):
            connection = await endpoint.connect(iroh.EndpointAddr(peer, None, [address]), ALPN)
            stream = await connection.open_bi()
            await stream.send().write_all(_TAG.pack(tag))
            await stream.recv().read_exact(len(_YES))
    except (iroh.IrohError, TimeoutError):
        return None
    return connection
