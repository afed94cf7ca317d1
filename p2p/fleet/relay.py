"""Takes a request to a replica and its answer back, trying again until the answer has begun."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import aiohttp
import msgspec
from aiohttp import web

from p2p.fleet.pool import Pool, Refused, Ticket
from p2p.fleet.replica import Replica
from p2p.fleet.routing import Marks
from p2p.fleet.status import Outcome
from p2p.serve import refusals

TRIES = 3  # so that a request that crashes its replica cannot go on to crash them all

_OF_ONE_CONNECTION = {
    *("host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("content-length", "content-encoding", "accept-encoding", "expect", "date", "server"),
    *("authorization", "proxy-authorization", "x-api-key", "cookie"),
}
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)


class _Lost(Exception):
    """The replica has failed this request."""


class _Error(msgspec.Struct):
    code: int


class _Failure(msgspec.Struct):
    error: _Error


class Relay:
    def __init__(self, pool: Pool, session: aiohttp.ClientSession) -> None:
        self._pool, self._session = pool, session
        self.outcomes: Counter[Outcome] = Counter()
        self.retries = 0

    async def answer(self, request: web.Request, body: bytes, marks: Marks) -> web.StreamResponse:
        tried: set[Replica] = set()
        left = TRIES
        outcome: Outcome = "abandoned"
        try:
            while True:
                with self._pool.ticket(marks, tried) as ticket:
                    replica = await ticket.granted
                    call = _Call(request, body, ticket, replica, is_last=left == 1)
                    try:
                        await call.run(self._session)
                        outcome = "failed" if call.response.status >= 500 else "answered"
                        return call.response
                    except ConnectionError:  # the client's
                        return call.response
                    except _Lost as lost:
                        replica.doubt()
                        left -= not isinstance(lost.__cause__, aiohttp.ClientConnectorError)
                    finally:
                        if call.is_complete:  # clients hang up on reading a stream's last event
                            outcome = "answered"
                if call.is_complete:
                    return call.response
                if ticket.has_begun:
                    outcome = "cut"
                    return await call.end_with_error()
                if not left:
                    raise Refused(502, f"{TRIES} tries have failed, the last on {replica.name}.")
                tried.add(replica)
                self.retries += 1
        except Refused as refused:
            outcome = "refused" if refused.code == 503 else "failed"
            raise
        finally:
            self.outcomes[outcome] += 1


class _Call:
    def __init__(
        self, request: web.Request, body: bytes, ticket: Ticket, replica: Replica, is_last: bool
    ) -> None:
        self._request, self._body = request, body
        self._ticket, self._replica, self._is_last = ticket, replica, is_last
        self.response = web.StreamResponse()
        self.is_complete = False

    async def run(self, session: aiohttp.ClientSession) -> None:
        try:
            async with (
                asyncio.timeout(None) as self._ticket.cutoff,
                aclosing(self._pieces(session)) as pieces,
            ):
                async for piece in pieces:
                    if not self._ticket.has_begun:
                        self._ticket.has_begun = True
                        await self.response.prepare(self._request)
                    self.is_complete |= piece[-32:].rstrip().endswith(b"data: [DONE]")
                    await self.response.write(piece)
        except TimeoutError as error:
            raise _Lost from error
        finally:
            self._ticket.cutoff = None

    async def _pieces(self, session: aiohttp.ClientSession) -> AsyncGenerator[bytes]:
        """A stream in whole lines, as they come. Any other answer is put in `response` whole."""
        request, replica = self._request, self._replica
        try:
            async with session.post(
                f"{replica.url}{request.rel_url}",
                data=self._body,
                headers=_passed_on(request) | replica.authorization,
                allow_redirects=False,
            ) as answer:
                if (answer.status >= 500 and not self._is_last) or answer.status == 401:
                    raise _Lost
                headers = _passed_on(answer) | {"X-Replica": replica.name}
                if answer.content_type != "text/event-stream":
                    body = await answer.read()
                    self.response = web.Response(body=body, status=answer.status, headers=headers)
                    return
                self.response = web.StreamResponse(status=answer.status, headers=headers)
                held = b""
                while chunk := await answer.content.readany():
                    held += chunk
                    end = held.rfind(b"\n") + 1
                    if end and (self._ticket.has_begun or self._begins(held[:end])):
                        yield held[:end]
                        held = held[end:]
                if held:
                    yield held
        except (aiohttp.ClientError, OSError) as error:
            raise _Lost from error

    def _begins(self, lines: bytes) -> bool:
        """A server sends its headers and keep-alive comments before it has any token."""
        if not (first := _DATA.search(lines)):
            return False
        with suppress(ValueError, RecursionError):
            if msgspec.json.decode(first[1], type=_Failure).error.code >= 500 and not self._is_last:
                raise _Lost
        return True

    async def end_with_error(self) -> web.StreamResponse:
        message = f"replica {self._replica.name} was lost in the middle of this answer. Ask again."
        event = msgspec.json.encode(refusals.body(502, message))
        with suppress(ConnectionError):
            await self.response.write(b"\ndata: " + event + b"\n\n")
        return self.response


def _passed_on(message: web.Request | aiohttp.ClientResponse) -> dict[str, str]:
    return {k: v for k, v in message.headers.items() if k.lower() not in _OF_ONE_CONNECTION}
