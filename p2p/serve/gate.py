"""What every request passes before vLLM sees it: the key, the ring's health, and the limits."""

import hmac
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from p2p.ring.status import RingStatus

RETRY_AFTER_S = 5
MAX_BODY_BYTES = 32 * 2**20

_HEALTH = ("/health", "/ping")
# vLLM's own check covers /v1, and leaves /invocations and /tokenize open.
_OPEN = (*_HEALTH, "/metrics", "/ring")
_POOLING = ("embeddings", "embed", "pooling", "classify", "score", "rerank")
_KINDS = {400: "BadRequestError", 401: "AuthenticationError", 413: "BadRequestError"}
_TOO_LARGE = f"a request may be {MAX_BODY_BYTES // 2**20} MiB long at most."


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
        self._keys = [key.encode() for key in keys]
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
            return JSONResponse(body, 503, {"Retry-After": str(RETRY_AFTER_S)})
        if path not in _OPEN and not self._has_key(headers):
            return _error(401, "send this server's API key as `Authorization: Bearer KEY`.")
        if scope["method"] != "POST":
            return None
        if path.rpartition("/")[2] in _POOLING:
            return _error(400, "this server generates text. It has no embeddings or scores.")
        if (length := headers.get("content-length", "")).isdecimal() and int(
            length
        ) > MAX_BODY_BYTES:
            return _error(413, _TOO_LARGE)
        if status.state == "ready":
            self._held.clear()
        elif len(self._held) >= self._most_queued:
            return _error(
                503, f"the queue is full while the ring is {status.state}: {status.reason}"
            )
        if self._open >= self._most_running + self._most_queued:
            return _error(503, f"the queue is full: {self._open} requests are open.")
        return None

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        return not self._keys or (scheme.lower() == "bearer" and any(matches))


def _bounded(receive: Receive) -> Receive:
    """For a body that comes in chunks, with no length given."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return counting


def _error(code: int, message: str) -> Response:
    error = {"message": message, "type": _KINDS.get(code, "ServiceUnavailable"), "code": code}
    headers = {"Retry-After": str(RETRY_AFTER_S)} if code == 503 else None
    return JSONResponse({"error": error}, code, headers)
