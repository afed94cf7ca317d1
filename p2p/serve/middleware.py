"""What stands before vLLM's routes: the gate, the ring's health, and the limits of the queue."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from p2p.data.values import BadValue
from p2p.origins import Origins
from p2p.protocol.status import RingStatus
from p2p.serve import guided, page, refusals
from p2p.serve.gate import HEALTH, Gate
from p2p.serve.refusals import Answer

_LOOK_S = 0.1
_NEED_NO_RING = ("tokenize", "detokenize", "count_tokens", "render", "cancel")
_POOLING = ("embeddings", "embed", "pooling", "classify", "score", "rerank")
_GENERATING = ("completions", "responses", "messages")


class OwnOrigins:
    """The gate's first check, ahead of vLLM's CORS and any --middleware, which answer too."""

    def __init__(self, app: ASGIApp, origins: Origins) -> None:
        self._app, self._origins = app, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = scope["type"] != "lifespan" and self._origins.objection(Headers(scope=scope))
        app = _response(refusals.error(403, objection)) if objection else self._app
        await app(scope, receive, send)


class Middleware:
    def __init__(
        self,
        app: ASGIApp,
        gate: Gate,
        latest: Callable[[], RingStatus],
        max_running: int,
        max_queued: int,
        keep_alive_s: float,
        pool_file: Path | None = None,
        generates: bool = True,
    ) -> None:
        self._generates = generates
        self._app, self._gate, self._latest = app, gate, latest
        self._max_running, self._max_queued = max_running, max_queued
        self._keep_alive_s, self._pool_file = keep_alive_s, pool_file
        self._open = self._held = 0  # those that are held wait for the ring, and count as open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        method = scope.get("method", "GET")  # a WebSocket has none
        path = scope["path"].removeprefix(scope.get("root_path") or "")
        headers = _Headers(scope=scope)
        answer = self._gate.answer(method, path, headers, scope["server"])
        if answer is None and path in HEALTH:
            answer = self._ill_health(self._gate.has_key(headers))
        elif answer is None and method == "GET":
            answer = page.answer(path, self._latest, self._pool_file)
        elif answer is None and method == "POST":
            answer = await self._run(path, scope, receive, send)
            if answer is None:
                return
        app = _response(answer) if answer else self._app
        await app(scope, receive, send)

    def _ill_health(self, has_key: bool) -> Answer | None:
        if (status := self._latest()).state == "ready":
            return None
        # The reason may quote addresses, paths and a peer's words.
        reason = status.reason if has_key else "send the API key to see why."
        lost = [stage.rank for stage in status.stages if not stage.reachable]
        return refusals.as_json(
            503, {"status": status.state, "reason": reason, "unreachable": lost}
        )

    async def _run(self, path: str, scope: Scope, receive: Receive, send: Send) -> Answer | None:
        """None if vLLM has answered."""
        if path.rpartition("/")[2] in (_POOLING if self._generates else _GENERATING):
            return refusals.error(400, refusals.NO_POOLING if self._generates else refusals.NO_TEXT)
        if self._open >= self._max_running + self._max_queued:
            return refusals.error(503, f"the queue is full: {self._open} requests are open.")
        self._open += 1
        try:
            # A body that comes in chunks has no length for the gate to see.
            body = bytearray()
            async for chunk in Request(scope, receive).stream():
                body += chunk
                if len(body) > refusals.MAX_BODY_BYTES:
                    return refusals.error(413, refusals.TOO_LARGE)
            receive = _replaying(guided.translated(bytes(body)), receive)
            if path.rpartition("/")[2] not in _NEED_NO_RING and (cause := await self._outage()):
                return refusals.error(503, cause)
            with _kept_alive(send, self._keep_alive_s) as sending:
                await self._app(scope, receive, sending)
            return None
        except BadValue as error:
            return refusals.error(400, str(error))
        except ClientDisconnect:
            return None
        finally:
            self._open -= 1

    async def _outage(self) -> str | None:
        """Why the ring takes no request, if a short wait does not mend that."""
        deadline = time.monotonic() + refusals.BROKEN_WAIT_S * (self._held < self._max_queued)
        self._held += 1
        try:
            while (status := self._latest()).state != "ready":
                if status.state == "draining":
                    return "the server is stopping."
                if time.monotonic() >= deadline:
                    return f"the ring is {status.state}: {status.reason}"
                await asyncio.sleep(_LOOK_S)
            return None
        finally:
            self._held -= 1


class _Headers(Headers):
    def __getitem__(self, key: str) -> str:
        return super().__getitem__(key).encode("latin-1").decode(errors="surrogateescape")


def _response(answer: Answer) -> ASGIApp:
    return Response(answer.body, answer.status, answer.headers)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again


@contextmanager
def _kept_alive(send: Send, every_s: float) -> Iterator[Send]:
    """Comments keep clients and proxies from closing a stream that has paused for a lost stage.

    vLLM has its own for only two of its streaming routes.
    """
    commenting: asyncio.Task[None] | None = None
    sent_at = 0.0

    async def sending(message: Message) -> None:
        nonlocal commenting, sent_at
        sent_at = time.monotonic()
        if message["type"] == "http.response.start":
            kind = Headers(raw=message.get("headers", [])).get("content-type", "")
            if every_s and kind.startswith("text/event-stream"):
                commenting = asyncio.create_task(comment())
        elif commenting and not message.get("more_body"):
            commenting.cancel()
        await send(message)

    async def comment() -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(sent_at + every_s - time.monotonic())
                if time.monotonic() - sent_at >= every_s:
                    body = b": keep-alive\n\n"
                    await sending({"type": "http.response.body", "body": body, "more_body": True})

    try:
        yield sending
    finally:
        if commenting:
            commenting.cancel()
