"""What every request passes before vLLM sees it: the key, the ring's health, and the limits."""

from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from p2p.ring.status import RingStatus
from p2p.serve import refusals
from p2p.serve.refusals import MAX_BODY_BYTES, TOO_LARGE

_HEALTH = ("/health", "/ping")
# vLLM's own check covers /v1, and leaves /invocations and /tokenize open.
_OPEN = (*_HEALTH, "/metrics", "/ring")


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        latest: Callable[[], RingStatus],
        keys: Sequence[str],
        most_running: int,
        most_queued: int,
    ) -> None:
        self._app, self._latest = app, latest
        self._keys = keys
        self._most_running, self._most_queued = most_running, most_queued
        self._open = 0
        self._held: set[int] = set()  # those of them that came since the ring last ran

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "OPTIONS":
            return await self._app(scope, receive, send)
        if (answer := self._answer(scope)) is not None:
            return await answer(scope, receive, send)
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        if self._latest().state != "ready":
            self._held.add(id(scope))
        self._open += 1
        try:
            await self._app(scope, _bounded(receive), send)
        finally:
            self._open -= 1
            self._held.discard(id(scope))

    def _answer(self, scope: Scope) -> Response | None:
        path = scope["path"].removeprefix(scope.get("root_path") or "")
        headers, status = Headers(scope=scope), self._latest()
        if path in _HEALTH and status.state != "ready":
            lost = [stage.rank for stage in status.stages if not stage.reachable]
            body = {"status": status.state, "reason": status.reason, "unreachable": lost}
            return JSONResponse(body, 503, refusals.headers(503))
        if path not in _OPEN and not refusals.has_key(headers.get("authorization"), self._keys):
            return _error(401, refusals.NO_KEY)
        if scope["method"] != "POST":
            return None
        if refusals.is_pooling(path):
            return _error(400, refusals.NO_POOLING)
        if (length := headers.get("content-length", "")).isdecimal() and int(
            length
        ) > MAX_BODY_BYTES:
            return _error(413, TOO_LARGE)
        if status.state == "ready":
            self._held.clear()
        elif len(self._held) >= self._most_queued:
            return _error(
                503, f"the queue is full while the ring is {status.state}: {status.reason}"
            )
        if self._open >= self._most_running + self._most_queued:
            return _error(503, f"the queue is full: {self._open} requests are open.")
        return None


def _bounded(receive: Receive) -> Receive:
    """For a body that comes in chunks, with no length given."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
        return message

    return counting


def _error(code: int, message: str) -> Response:
    return JSONResponse(refusals.body(code, message), code, refusals.headers(code))
