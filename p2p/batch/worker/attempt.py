"""Waits for the server, then sends the rows while it watches the server and the signals."""

import asyncio
import gc
import itertools
import logging
import os
import signal
import time
from collections.abc import Coroutine
from typing import Any

import uvloop

from p2p import logs
from p2p.batch.worker.client import Client
from p2p.batch.worker.part import Part
from p2p.batch.worker.sender import Sender, ServerFault
from p2p.batch.worker.server import Server
from p2p.batch.worker.stop import Stop
from p2p.batch.worker.tracking import Tracker
from p2p.data.results.responses import Result

log = logging.getLogger(__name__)

SAVE_EVERY_S = 3.0
_LOOK_S = 0.1
# At Python's 700, the collector walks the open requests for a quarter of the time.
_YOUNG_OBJECTS = 50_000
_SIGNAL_LAG_S = 3  # SLURM signals a job's server and its worker one after the other


def run(part: Part, server: Server, stop: Stop, tracker: Tracker) -> None:
    """Returns when no row is left, or after a signal."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        uvloop.run(_Attempt(part, server, stop, tracker).run())
    except ServerFault as fault:
        deadline = time.monotonic() + (_SIGNAL_LAG_S if "SLURM_JOB_ID" in os.environ else _LOOK_S)
        while not stop.signal and time.monotonic() < deadline:
            time.sleep(_LOOK_S)
        if not stop.signal:
            cause = server.death() or server.with_last_error(str(fault))
            raise ServerFault(
                f"{cause.rstrip('.')}. {part.rows_left:,} rows are left unfinished: run the same "
                "command to go on."
            ) from None
    finally:
        gc.set_threshold(*thresholds)


class _Attempt:
    def __init__(self, part: Part, server: Server, stop: Stop, tracker: Tracker) -> None:
        self._part, self._server, self._stop, self._tracker = part, server, stop, tracker
        self._job, self._report = part.job, part.report
        self._client = Client(server, part.job.limits.request_timeout_s)

    async def run(self) -> None:
        async with self._client:
            started = time.monotonic()
            await _first_of(self._until_healthy(), self._watch(has_grace=False))
            self._report.progress.starting_s = time.monotonic() - started
            with self._stop.at_once():
                self._part.begin()
            self._report.progress.state = "running"
            self._report.measure()
            try:
                await _first_of(
                    self._send(), self._watch(has_grace=True), self._save(), self._stay_healthy()
                )
            finally:
                self._report.measure()

    async def _until_healthy(self) -> None:
        how, problem = self._job.server, "it does not answer"
        try:
            async with asyncio.timeout(how.health_wait_s) as limit:
                for looks in itertools.count():
                    if not (found := await self._client.ill_health()):
                        return
                    if not looks:
                        log.info("waiting up to %g s for the server: %s", how.health_wait_s, found)
                    problem = found
                    if self._server.is_waiting:
                        limit.reschedule(asyncio.get_running_loop().time() + how.health_wait_s)
                    await asyncio.sleep(min(_LOOK_S * (1 + looks / 4), 2, how.health_interval_s))
        except TimeoutError:
            raise ServerFault(
                f"the server was not healthy within {how.health_wait_s:g} s ({problem})."
            ) from None

    async def _send(self) -> None:
        part, left = self._part, self._part.rows_left
        function = part.rows.function
        connections = self._job.limits.connections or self._server.connections
        connections = connections if function and function.asks else min(connections, left)
        log.info("sending %d rows to %s, %d at a time.", left, self._server.base_url, connections)
        tokenizer = self._client.count_tokens if self._server.is_own else None

        def keep(result: Result) -> None:
            part.add(result)
            bar.advance(f"{self._report.progress.failed} failed")

        with logs.Progress(left + self._report.count, "row", self._report.count) as bar:
            sender = Sender(self._job, self._client, tokenizer, self._stop, keep, bar.add_tokens)
            await sender.send(part.requests(), connections, function, part.request_for)

    async def _watch(self, has_grace: bool) -> None:
        stop, is_told = self._stop, False
        while not (stop.is_overdue or (stop.signal and not has_grace)):
            if stop.signal and not is_told:
                is_told = True
                log.info(
                    "%s: stopping when the open requests end.", signal.Signals(stop.signal).name
                )
            if death := self._server.death():
                raise ServerFault(death)
            self._client.end_overdue()
            await asyncio.sleep(_LOOK_S)

    async def _save(self) -> None:
        while True:
            await asyncio.to_thread(self._part.checkpoint)
            await asyncio.sleep(SAVE_EVERY_S)
            self._report.measure()
            self._tracker.log()

    async def _stay_healthy(self) -> None:
        """A server may hold requests while it mends. It gets as long for that as for its start."""
        while True:
            count = self._report.count
            await asyncio.sleep(self._job.server.health_interval_s)
            if self._report.count == count:
                await _first_of(self._until_healthy(), self._until_more_than(count))

    async def _until_more_than(self, count: int) -> None:
        while self._report.count == count:
            await asyncio.sleep(_LOOK_S)


async def _first_of(*jobs: Coroutine[Any, Any, None]) -> None:
    """Ends the others when one returns or raises."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
