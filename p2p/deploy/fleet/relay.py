"""Takes a request to a replica and its answer back, trying again until the answer has begun."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import cast

import aiohttp
import msgspec
from aiohttp import web

from p2p.deploy.fleet.overview import Outcome
from p2p.deploy.fleet.pool import Pool, Refused
from p2p.deploy.fleet.replica import Replica, Ticket
from p2p.deploy.fleet.routing import Marks
from p2p.serve import proof, refusals
from p2p.serve.connector import Unproven

TRIES = 3  # so that a request that crashes its replica cannot go on to crash them all

_OF_ONE_CONNECTION = {
    *("host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("content-length", "content-encoding", "accept-encoding", "expect", "date", "server"),
    *("authorization", "proxy-authorization", "x-api-key", "cookie", "origin"),
    *(proof.CHALLENGE.lower(), proof.SERVER.lower()),
}
_NOT_SENT = (aiohttp.ClientConnectorError, Unproven)
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)
_COMMENTS = re.compile(rb"((:.*)?\n)+")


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
        stream = web.StreamResponse()  # a comment may open it before any try has begun
        outcome: Outcome = "abandoned"
        try:
            while True:
                with self._pool.ticket(marks, tried) as ticket:
                    replica = await ticket.granted
                    call = _Call(request, body, stream, ticket, replica, is_last=left == 1)
                    try:
                        await call.run(self._session)
                        outcome = "failed" if call.response.status >= 500 else "answered"
                        if stream.prepared and isinstance(call.response, web.Response):
                            return await _end(stream, cast(bytes, call.response.body))
                        return call.response
                    except ConnectionError:  # the client's
                        return call.response
                    except _Lost as lost:
                        replica.doubt()
                        left -= not isinstance(lost.__cause__, _NOT_SENT)
                    finally:
                        if call.is_complete:  # clients hang up on reading a stream's last event
                            outcome = "answered"
                if call.is_complete:
                    return call.response
                if ticket.has_begun:
                    outcome = "cut"
                    cause = f"replica {replica.name} was lost in the middle of this answer."
                    return await _end(stream, refusals.error(502, f"{cause} Ask again.").body)
                if not left:
                    raise Refused(502, f"{TRIES} tries have failed, the last on {replica.name}.")
                tried.add(replica)
                self.retries += 1
        except Refused as refused:
            outcome = "refused" if refused.code == 503 else "failed"
            if stream.prepared:
                return await _end(stream, refusals.error(refused.code, str(refused)).body)
            raise
        finally:
            self.outcomes[outcome] += 1


class _Call:
    def __init__(
        self,
        request: web.Request,
        body: bytes,
        stream: web.StreamResponse,
        ticket: Ticket,
        replica: Replica,
        is_last: bool,
    ) -> None:
        self._request, self._body = request, body
        self._ticket, self._replica, self._is_last = ticket, replica, is_last
        self.response = stream
        self.is_complete = False

    async def run(self, session: aiohttp.ClientSession) -> None:
        try:
            async with (
                asyncio.timeout(None) as self._ticket.cutoff,
                aclosing(self._pieces(session)) as pieces,
            ):
                async for piece in pieces:
                    if not self.response.prepared:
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
                headers=_passed_on(request) | replica.headers,
                allow_redirects=False,
            ) as answer:
                if (answer.status >= 500 and not self._is_last) or answer.status == 401:
                    raise _Lost
                headers = _passed_on(answer) | {"X-Replica": replica.name}
                if answer.content_type != "text/event-stream":
                    body = await answer.read()
                    self.response = web.Response(body=body, status=answer.status, headers=headers)
                    return
                if not self.response.prepared:
                    self.response.set_status(answer.status)
                    self.response.headers.update(headers)
                held, ticket = b"", self._ticket
                while chunk := await answer.content.readany():
                    held += chunk
                    if not (end := held.rfind(b"\n") + 1):
                        continue
                    ticket.has_begun = ticket.has_begun or self._begins(held[:end])
                    if ticket.has_begun or _COMMENTS.fullmatch(held, 0, end):
                        yield held[:end]
                        held = held[end:]
                if held or not self.response.prepared:
                    ticket.has_begun = True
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


async def _end(stream: web.StreamResponse, error: bytes) -> web.StreamResponse:
    """Its status has been sent, so an error can only be an event."""
    with suppress(ConnectionError):
        await stream.write(b"\ndata: " + b" ".join(error.splitlines()) + b"\n\n")
    return stream


def _passed_on(message: web.Request | aiohttp.ClientResponse) -> dict[str, str]:
    return {k: v for k, v in message.headers.items() if k.lower() not in _OF_ONE_CONNECTION}
