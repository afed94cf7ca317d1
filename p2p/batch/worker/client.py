"""One request at a time: sends it, and says what kind of answer came."""

import asyncio
import ipaddress
import json
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from p2p.batch.worker.server import Server
from p2p.data.bodies import EMBEDDING
from p2p.data.escaping import LOWEST_LOGPROB, printable
from p2p.data.values import finite

MAX_RESPONSE_BYTES = 256 * 2**20
_MAX_MESSAGE = 1000
_CONNECT_S = 30
_HEALTH_S = 30

_Check = Callable[[Any], str | None]


class Verdict(Enum):
    ANSWERED = auto()
    REFUSED = auto()  # the row's fault, so another try would end the same
    BUSY = auto()
    FAILED = auto()  # the row's fault or the server's
    BARRED = auto()  # a wrong key, model or URL


@dataclass(slots=True)
class Reply:
    verdict: Verdict
    body: Any = None  # the server's own: JSON as it is, or else text
    status: int = 0  # 0 if no whole answer came
    request_id: str = ""
    code: str = ""
    message: str = ""
    retry_after_s: float = 0


class Client:
    def __init__(self, server: Server, timeout_s: float) -> None:
        self._server, self._timeout_s = server, timeout_s
        self._open: dict[asyncio.Timeout, float] = {}  # when each was sent, oldest first
        self._queue_moved_at = 0.0
        self._proxies: dict[str, str | None] = {}

    async def __aenter__(self) -> Self:
        headers = {"Content-Type": "application/json"}
        if self._server.key:
            headers["Authorization"] = f"Bearer {self._server.key}"
        self._session = aiohttp.ClientSession(
            connector=self._server.connector(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def post(self, path: str, data: bytes) -> Reply:
        flaw = _flaw_of_vectors if path == EMBEDDING else _flaw
        with self._server.routed(data) as base_url:
            return await self._post(f"{base_url}{path}", data, flaw)

    @property
    def is_server_waiting(self) -> bool:
        return self._server.is_waiting

    async def count_tokens(self, text: str) -> int | None:
        """By the tokenizer of the worker's own pipeline."""
        data = msgspec.json.encode({"prompt": text, "add_special_tokens": False})
        errors = aiohttp.ClientError, OSError, ValueError, KeyError
        with suppress(*errors), self._server.routed(b"") as base_url:
            async with asyncio.timeout(_HEALTH_S):
                async with self._request("POST", f"{_root(base_url)}/tokenize", data) as response:
                    return (await response.json())["count"]
        return None

    async def ill_health(self) -> str | None:
        """None if each of the server's replicas is ready."""
        if not (base_urls := self._server.base_urls):
            return "it is not listening yet"
        return next(filter(None, await asyncio.gather(*map(self._ill_health, base_urls))), None)

    async def _ill_health(self, base_url: str) -> str | None:
        """One with no /health is asked for its models."""
        try:
            for url in (f"{_root(base_url)}/health", f"{base_url}/models"):
                async with asyncio.timeout(_HEALTH_S), self._request("GET", url) as response:
                    if response.status >= 500:
                        why = _message(_parsed(await _read(response) or b""))
                        return self._clean(
                            f"{url} answers {response.status}{f': {why}' * bool(why)}"
                        )
                    if response.status == 200:
                        break
        except (aiohttp.ClientError, OSError) as error:
            return self._unreached(error)
        return None

    def end_overdue(self) -> None:
        """Time in the server's queue does not count, for as long as that queue moves."""
        now = time.monotonic()
        if self._server.is_waiting:
            self._queue_moved_at = now
        if now - self._queue_moved_at > self._timeout_s:
            for timeout, sent_at in self._open.items():
                if now - sent_at > self._timeout_s and timeout.when() is None:
                    timeout.reschedule(0)

    def _request(self, method: str, url: str, data: bytes | None = None) -> Any:
        if url not in self._proxies:
            self._proxies[url] = _proxy(url)
        return self._session.request(
            method, url, data=data, proxy=self._proxies[url], allow_redirects=False
        )

    async def _post(self, url: str, data: bytes, flaw: _Check) -> Reply:
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._open[timeout] = time.monotonic()
                async with self._request("POST", url, data) as response:
                    content = await _read(response)
            if next(iter(self._open)) is timeout:
                self._queue_moved_at = time.monotonic()
        except (aiohttp.ClientError, OSError) as error:
            if timeout.expired():
                return _failed("timeout", f"no answer in {self._timeout_s:g} s")
            return _failed("connection_error", self._unreached(error))
        finally:
            self._open.pop(timeout, None)
        if content is None:
            return _failed("bad_response", f"over {MAX_RESPONSE_BYTES // 2**20} MiB long")
        return self._reply(response, content, flaw)

    def _reply(self, response: aiohttp.ClientResponse, content: bytes, flaw: _Check) -> Reply:
        body, status = _parsed(content), response.status
        request_id = self._clean(response.headers.get("X-Request-Id", ""))
        if status == 200 and not flaw(body):
            return Reply(Verdict.ANSWERED, body, status, request_id)
        text = self._server.redacted(content.decode(errors="replace"))
        try:
            body = text if body is None else self._redacted(body)
        except RecursionError:
            body = text
        if status == 200:
            message = self._clean(_message(body) or flaw(body) or "")
            return Reply(Verdict.FAILED, body, status, request_id, "bad_response", message)
        message = self._clean(_message(body) or text[:_MAX_MESSAGE] or response.reason or "")
        wait_s = _seconds(response.headers.get("Retry-After", ""))
        code, message = f"http_{status}", message or "no reason given"
        return Reply(_verdict(status, wait_s), body, status, request_id, code, message, wait_s or 0)

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._redacted(key): self._redacted(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._redacted(each) for each in value]
        return self._server.redacted(value) if isinstance(value, str) else value

    def _unreached(self, error: Exception) -> str:
        if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
            return f"nothing listens at {self._server.base_url}"
        return self._clean(str(error) or f"no answer from {self._server.base_url}")

    def _clean(self, message: str) -> str:
        return printable(" ".join(self._server.redacted(message).split())[:_MAX_MESSAGE])


def _root(base_url: str) -> str:
    return base_url.removesuffix("/v1")


def _proxy(url: str) -> str | None:
    parts = urlsplit(url)
    with suppress(ValueError):
        if parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback:
            return None
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


async def _read(response: aiohttp.ClientResponse) -> bytes | None:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
            return None
    return b"".join(chunks)


def _parsed(content: bytes) -> Any:
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(content)
    # Python's servers write -Infinity and halves of characters, which strict JSON does not have.
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        lenient = finite(json.loads(content.decode(errors="replace")), LOWEST_LOGPROB)
        return msgspec.json.decode(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
    return None


def _flaw(body: Any) -> str | None:
    choices = body.get("choices") if isinstance(body, dict) else None
    if not (choices and isinstance(choices, list)):
        return "the response is not JSON with `choices`"
    for choice in choices:
        if not isinstance(choice, dict):
            return "a choice is not a JSON object"
        if (reason := choice.get("finish_reason")) in ("error", "abort"):
            return f"the answer ended with `{reason}`"
    return None


def _flaw_of_vectors(body: Any) -> str | None:
    items = body.get("data") if isinstance(body, dict) else None
    if not (items and isinstance(items, list)) or "choices" in body:
        return "the response is not JSON with `data`"
    for item in items:
        vector = item.get("embedding") if isinstance(item, dict) else None
        if not (vector and type(vector) is list and {*map(type, vector)} <= {float, int}):
            return "an embedding is not a list of finite numbers"
    return None


def _message(body: Any) -> str | None:
    for key in ("error", "message", "detail", "reason"):
        if isinstance(body, dict) and body.get(key):
            return _message(body[key]) or str(body[key])
    return None


def _failed(code: str, message: str) -> Reply:
    return Reply(Verdict.FAILED, code=code, message=message)


def _verdict(status: int, wait_s: float | None) -> Verdict:
    if status == 429 or (status == 503 and wait_s is not None):
        return Verdict.BUSY
    if status in (401, 404, 405, 407) or 300 <= status < 400:
        return Verdict.BARRED
    if 400 <= status < 500 and status not in (403, 408, 409):
        return Verdict.REFUSED
    return Verdict.FAILED


def _seconds(retry_after: str) -> float | None:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
