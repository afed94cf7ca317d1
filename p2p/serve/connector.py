"""For clients of servers that we start: a connection carries nothing until its far end is known."""

import asyncio
import ipaddress
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError

from p2p.serve import proof

_KEEP_ALIVE_S = 2  # below uvicorn's 5, so that no request meets a closing connection
_ANSWER_S = 30
_LISTENING = "0A"
_OWNERS = {os.getuid(), 0}  # root opens a container's ports


class Unproven(aiohttp.ClientConnectionError):
    """Nothing of the request was sent."""


class Starting(Unproven):
    """A server that is still loading answers everything with 503."""


class Connector(aiohttp.TCPConnector):
    """Calls `check` once for each connection, since a port can change hands between any two."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
        self._checked: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> Connection:
        connection = await super().connect(req, traces, timeout)
        server = req.headers.get(proof.SERVER, "")
        try:
            if self._checked.get(connection.protocol) != server:
                await self.check(req, connection)
                self._checked[connection.protocol] = server
        except BaseException:
            connection.close()
            raise
        return connection

    async def check(self, request: aiohttp.ClientRequest, connection: Connection) -> None:
        pass


class ProvingConnector(Connector):
    """For our own servers. They must have the key that the request would send."""

    async def check(self, request: aiohttp.ClientRequest, connection: Connection) -> None:
        url, transport, protocol = request.url, connection.transport, connection.protocol
        if url.scheme == "https":  # the certificate is its proof
            return
        if protocol is None or not (transport and (peer := transport.get_extra_info("peername"))):
            raise aiohttp.ServerDisconnectedError
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        asked = proof.challenge(key)
        protocol.set_response_params()
        head = f"Host: {request.headers['Host']}\r\n{proof.CHALLENGE}: {asked}"
        transport.write(f"GET {url.raw_path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        try:
            async with asyncio.timeout(_ANSWER_S):
                answer, _ = await protocol.read()
        except (HttpProcessingError, aiohttp.EofStream):
            raise Unproven(f"what listens at {url.origin()} does not speak plain HTTP") from None
        if answer.code == 503:
            raise Starting("it is starting")
        if answer.code == 403:
            raise Unproven(f"{url.origin()} refuses that name: see its --allowed-origins")
        places = proof.place(peer), str(url.origin())
        given, server = answer.headers.get(proof.PROOF, ""), request.headers.get(proof.SERVER, "")
        if not proof.holds(given, asked, key, places, server):
            raise Unproven(
                f"what listens at {url.origin()} cannot prove that it is our server, with our key"
            )


class OwnerConnector(Connector):
    """For a server that knows no proof. On this machine, the kernel says whose it is."""

    async def check(self, request: aiohttp.ClientRequest, connection: Connection) -> None:
        transport = connection.transport
        if not (transport and (peer := transport.get_extra_info("peername"))):
            raise aiohttp.ServerDisconnectedError
        address = ipaddress.ip_address(peer[0])
        is_here = address.is_loopback or peer[0] == transport.get_extra_info("sockname")[0]
        if request.proxy or request.url.scheme == "https" or not is_here:
            return
        if _owner(address, peer[1]) not in _OWNERS:
            raise Unproven(f"what listens at {request.url.origin()} is another user's program")


def _owner(address: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> int | None:
    """Listeners come first in these tables, whose rest is slow to read."""
    for table in ("tcp", "tcp6")[address.version == 6 :]:
        with suppress(FileNotFoundError), Path("/proc/self/net", table).open() as lines:
            for _, local, _, state, _, _, _, uid, *_ in map(str.split, lines):
                if state == _LISTENING and local.endswith(f":{port:04X}"):
                    words = bytes.fromhex(local.partition(":")[0])
                    packed = b"".join(
                        struct.pack("=I", *w) for w in struct.iter_unpack(">I", words)
                    )
                    bound = ipaddress.ip_address(packed)
                    bound = getattr(bound, "ipv4_mapped", None) or bound
                    if bound.is_unspecified or bound == address:
                        return int(uid)
    return None
