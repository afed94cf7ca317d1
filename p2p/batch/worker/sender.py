"""Sends the rows, some at a time, and decides whose fault a failure is."""

import asyncio
import logging
import random
import resource
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

import msgspec

from p2p.batch.job import Job
from p2p.batch.worker import tokens
from p2p.batch.worker.client import Client, Reply, Verdict
from p2p.batch.worker.stop import Stop
from p2p.batch.worker.turns import Conversation, Maker
from p2p.data.bodies import CHAT, COMPLETION, EMBEDDING
from p2p.data.escaping import printable
from p2p.data.function import UserFunction
from p2p.data.results.responses import Response, Result, failure
from p2p.data.rows import Row
from p2p.errors import P2PError

log = logging.getLogger(__name__)

FIRST_BACKOFF_S = 1.0
_LONGEST_BACKOFF_S = 30
QUOTA_WINDOW_S = 65.0  # Quotas are counted by the minute.
_SPARE_FILES = 128
_SHOWN_FAILURES = 10
_SEEDS, _SEEDS_APART = 2**31, 1_327_217_885
_PROBES: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
    COMPLETION: {"prompt": "Hello", "max_tokens": 1},
    EMBEDDING: {"input": "Hello"},
}


class ServerFault(P2PError):
    """The rows that were open stay unfinished."""


def seed_of(job: Job) -> int | None:
    """The seed of a worker that runs all rows."""
    if not job.replicate:
        return None
    return zlib.crc32(f"{job.data.sample_seed} {job.part}".encode()) % _SEEDS


class Sender:
    def __init__(
        self,
        job: Job,
        client: Client,
        tokenizer: tokens.Tokenizer | None,
        stop: Stop,
        keep: Callable[[Result], None],
        count_tokens: Callable[[int], None],
    ) -> None:
        self._count_tokens = count_tokens
        self._limits, self._model, self._seed = job.limits, job.data.model, seed_of(job)
        self._client, self._tokenizer, self._stop, self._keep = client, tokenizer, stop, keep
        self._failures_in_a_row = self._failures_shown = 0
        self._answered_at = self._row_answered_at = time.monotonic()

    async def send(
        self, rows: Iterator[Row], connections: int, function: UserFunction | None, make: Maker
    ) -> None:
        """Returns when all have a result, or after a signal when no request is open."""
        connections = _allowed(connections)
        free = asyncio.Semaphore(connections)  # A row's function may ask several things at once.

        async def send_turn(row: Row, turn: int) -> Result | None:
            async with free:
                return await self._result(row, turn)

        def answer(row: Row) -> Awaitable[Result | None]:
            if function and row.given is not None:
                return Conversation(row, function, make, send_turn).result()
            return self._result(row)

        lanes = [asyncio.create_task(self._lane(rows, answer)) for _ in range(connections)]
        try:
            await asyncio.gather(*lanes)
        finally:
            for lane in lanes:
                lane.cancel()
            await asyncio.gather(*lanes, return_exceptions=True)

    async def _lane(
        self, rows: Iterator[Row], answer: Callable[[Row], Awaitable[Result | None]]
    ) -> None:
        while not self._stop.signal and (row := next(rows, None)):
            if result := await answer(row):
                result.key = row.key
                self._keep(result)
                if result.error:
                    self._show(row, result.error)
                if result.error or row.body is None:
                    await asyncio.sleep(0)  # Such a row may have waited for nothing.

    async def _result(self, row: Row, turn: int = 0) -> Result | None:
        if row.body is None or row.problem:
            return failure(row.index, row.id, "invalid_row", _placed(row, row.problem or ""))
        data = msgspec.json.encode(self._seeded(row, turn))
        while reply := await self._with_retries(row.path, data):
            if reply.verdict is Verdict.ANSWERED:
                self._row_answered_at = time.monotonic()
                counts = await tokens.count(reply.body, self._tokenizer)
                is_vector = row.path == EMBEDDING
                self._count_tokens(counts.prompt_tokens if is_vector else counts.completion_tokens)
                return Result(row.index, row.id, reply.body, None, counts)
            if reply.verdict is Verdict.REFUSED or await self._server_works(row.path):
                said = Response(reply.status, reply.request_id or None, reply.body)
                return failure(
                    row.index, row.id, reply.code, reply.message, said if reply.status else None
                )
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= self._limits.consecutive_failures:
                count = self._failures_in_a_row
                raise ServerFault(f"{count} requests in a row failed ({_told(reply)}).")
            await self._pause(0)
        return None

    def _seeded(self, row: Row, turn: int) -> dict[str, Any] | None:
        """A function that asks the same again wants another answer."""
        if self._seed is None or row.body is None or row.path == EMBEDDING:
            return row.body
        own = row.body.get("seed")
        own = own if isinstance(own, int) else row.index + turn * _SEEDS_APART
        return row.body | {"seed": (self._seed + own) % _SEEDS}

    async def _server_works(self, path: str) -> bool:
        """A row is blamed only by a server that can answer the simplest request."""
        reply = await self._when_free(path, self._probe(path))
        return reply is not None and reply.verdict in (Verdict.ANSWERED, Verdict.REFUSED)

    def _probe(self, path: str) -> bytes:
        return msgspec.json.encode(_PROBES[path] | {"model": self._model})

    async def _with_retries(self, path: str, data: bytes) -> Reply | None:
        """None after a signal."""
        tries = 0
        while reply := await self._when_free(path, data):
            if reply.verdict in (Verdict.ANSWERED, Verdict.REFUSED):
                break
            if tries == self._limits.retries:
                if reply.verdict is Verdict.BARRED:
                    raise ServerFault(
                        f"the server turns requests away ({_told(reply)}). Check the base URL, "
                        "the model's name, and the key in VLLM_API_KEY or OPENAI_API_KEY."
                    )
                break
            await self._pause(tries, reply.retry_after_s)
            tries += 1
        return reply

    async def _when_free(self, path: str, data: bytes) -> Reply | None:
        """A busy server uses up no retries.

        A request can be larger than a whole quota. It is taken to be so when the quota has been
        left alone for a window, and the server still turns it away, twice, yet takes a small one.
        """
        tries, strikes, began_at = 0, 0, time.monotonic()
        patience_s = self._limits.request_timeout_s
        while not self._stop.signal:
            reply = await self._post(path, data)
            if reply.verdict is not Verdict.BUSY:
                return reply
            unused_s = time.monotonic() - max(began_at, self._row_answered_at)
            if reply.status != 429 or unused_s < min(QUOTA_WINDOW_S, patience_s / 2):
                strikes = 0
            elif (await self._post(path, self._probe(path))).verdict is Verdict.ANSWERED:
                if (strikes := strikes + 1) == 2:
                    return replace(reply, verdict=Verdict.REFUSED)
            else:
                strikes = 0
            if self._client.is_server_waiting:
                self._answered_at = time.monotonic()
            elif time.monotonic() - self._answered_at + reply.retry_after_s > patience_s:
                raise ServerFault(f"the server is busy for over {patience_s:g} s ({_told(reply)}).")
            await self._pause(tries, reply.retry_after_s)
            tries += 1
        return None

    async def _post(self, path: str, data: bytes) -> Reply:
        reply = await self._client.post(path, data)
        if reply.verdict in (Verdict.ANSWERED, Verdict.REFUSED):
            self._failures_in_a_row, self._answered_at = 0, time.monotonic()
        return reply

    async def _pause(self, tries: int, asked_s: float = 0) -> None:
        backoff_s = min(FIRST_BACKOFF_S * 2 ** min(tries, 16), _LONGEST_BACKOFF_S)
        if asked_s:
            wait_s = min(asked_s, self._limits.request_timeout_s) * random.uniform(1, 1.25)
        else:
            wait_s = backoff_s * random.uniform(0.5, 1)
        until = time.monotonic() + wait_s
        while not self._stop.signal and (left_s := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, 0.5))

    def _show(self, row: Row, error: dict[str, Any]) -> None:
        self._failures_shown += 1
        message = error["message"]
        message = message if error["code"] == "invalid_row" else _placed(row, message)
        if self._failures_shown <= _SHOWN_FAILURES:
            log.warning("%s", message)
        elif self._failures_shown == _SHOWN_FAILURES + 1:
            log.warning("more rows have failed. Their error records say why.")


def _placed(row: Row, message: str) -> str:
    return printable(f"{row.place}: {message}")


def _told(reply: Reply) -> str:
    return f"{reply.status}: {reply.message}" if reply.status else reply.message


def _allowed(connections: int) -> int:
    """Each is an open file, and many systems start a process with a limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _SPARE_FILES
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
    if hard < wanted:
        connections = max(1, hard - _SPARE_FILES)
        log.warning("`ulimit -n` leaves room for only %d connections.", connections)
    return connections
