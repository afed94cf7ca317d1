"""All of a stage's links, behind blocking calls that any thread may make."""

import asyncio
import atexit
import concurrent.futures
import logging
import sys
import threading
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar

import iroh

from p2p.link.endpoint import Endpoint
from p2p.link.identity import id_of, stage_key
from p2p.link.link import CLOSED_CLEANLY, Connections, Link, LinkStatus, OnFrame, OnLost
from p2p.link.meeting import Meeting
from p2p.link.options import LinkError, LinkOptions
from p2p.link.peers import Peer, check_own_id, parse_peers
from p2p.link.priority import wake_promptly
from p2p.link.terminal import Terminal, open_terminal

__all__ = ["CLOSED_CLEANLY", "LinkStatus", "Mesh"]

log = logging.getLogger(__name__)

# How long a busy Python thread may keep the link thread waiting. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0002
CLOSE_S = 10

T = TypeVar("T")


class Mesh:
    """Links to this rank's neighbours on the ring, and between rank 0 and every other rank.

    Both callbacks run on the link thread, perhaps before `join` returns, and never after
    `close`. `on_frame(rank, frame)` gets a writable buffer to keep; if it raises, that link is
    lost. `on_lost(rank, reason)` comes once for a link, after its last frame. The reason reads
    on from "rank 1 ", and is CLOSED_CLEANLY if that rank called `close`.
    """

    def __init__(self, options: LinkOptions, on_frame: OnFrame, on_lost: OnLost) -> None:
        self._options, self._on_frame, self._on_lost = options, on_frame, on_lost
        self._links: dict[int, Link] = {}
        self._endpoint: Endpoint | None = None
        self._meeting: Meeting | None = None
        self._held = ExitStack()
        self._closing = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="p2p-link", daemon=True)
        self._thread.start()
        # iroh's thread would abort the process if it called into a Python that is shutting down.
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def join(self) -> None:
        """Meet the other stages. Returns when this rank's links are up, or raises LinkError."""
        options = self._options
        if options.world_size == 1:
            return
        typed = (options.peers or "").strip()
        given = parse_peers(typed, options) if typed else {}
        next_id = given[options.next_rank].id if given else None
        secret = self._held.enter_context(stage_key(options, next_id))
        check_own_id(given, id_of(secret), options.rank)
        sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_INTERVAL_S))
        try:
            if given or options.rendezvous:
                self._submit(self._meet(secret, given)).result()
            else:
                self._join_by_asking(secret)
        except concurrent.futures.CancelledError:
            raise LinkError("the links were closed before the stages had met.") from None

    def send(self, rank: int, *parts: bytes | memoryview) -> None:
        """Queue one frame, the parts joined. They must be contiguous, and stay unchanged."""
        self._links[rank].send(parts)

    def status(self, rank: int) -> LinkStatus:
        return self._links[rank].status()

    def close(self) -> None:
        """Deliver what is queued, waiting CLOSE_S at most, then hang up."""
        with self._closing:
            first, self._closed = not self._closed, True
            if first:
                atexit.unregister(self.close)
                asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _join_by_asking(self, secret: bytes) -> None:
        options = self._options
        with open_terminal() as terminal:
            if terminal is None:
                raise LinkError(
                    f"rank {options.rank} does not know the next stage, and has no terminal to "
                    f"ask on. Set IROH_PEER_ID to rank {options.next_rank}'s id or ticket, or "
                    f"P2P_RENDEZVOUS to a folder that all stages see. This stage's id is "
                    f"{id_of(secret)}."
                )
            meeting, me = self._submit(self._open_for_ticket(secret)).result()
            joined = self._submit(meeting.join())
            meeting.roster.given = self._ask(terminal, me, joined)
        joined.result()

    def _ask(
        self, terminal: Terminal, me: Peer, joined: concurrent.futures.Future[None]
    ) -> dict[int, Peer]:
        options = self._options
        previous = (options.rank - 1) % options.world_size
        terminal.say(f"Give rank {previous} this ticket of rank {options.rank}:\n\n{me.ticket}\n\n")
        question = f"Paste rank {options.next_rank}'s ticket: "
        while (typed := terminal.ask(question, joined.done)) is not None:
            try:
                if typed:
                    given = parse_peers(typed, options)
                    check_own_id(given, me.id, options.rank)
                    return given
            except LinkError as error:
                terminal.say(f"{error}\n")
        return {}

    def _submit(self, job: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._closing:
            if self._closed:
                job.close()
                raise concurrent.futures.CancelledError
            return asyncio.run_coroutine_threadsafe(job, self._loop)

    # The rest runs on the link thread.

    def _run_loop(self) -> None:
        wake_promptly()  # iroh's thread starts from this one, and inherits it
        with self._held:
            self._loop.run_forever()
            self._loop.close()

    async def _open(self, secret: bytes) -> tuple[Endpoint, Meeting]:
        self._endpoint = await Endpoint.bind(self._options, secret)
        self._meeting = Meeting(self._options, self._endpoint, self._add_link)
        return self._endpoint, self._meeting

    async def _open_for_ticket(self, secret: bytes) -> tuple[Meeting, Peer]:
        endpoint, meeting = await self._open(secret)
        await self._reach_relay(endpoint)
        return meeting, endpoint.describe()

    async def _meet(self, secret: bytes, given: dict[int, Peer]) -> None:
        endpoint, meeting = await self._open(secret)
        meeting.roster.given = given
        announcing = asyncio.create_task(self._announce(endpoint))
        try:
            await meeting.join()
        finally:
            announcing.cancel()

    async def _announce(self, endpoint: Endpoint) -> None:
        level = logging.DEBUG if self._options.rendezvous else logging.INFO
        log.log(level, "rank %d has the id %s", self._options.rank, endpoint.describe().id)
        await self._reach_relay(endpoint)
        log.log(level, "rank %d has the ticket %s", self._options.rank, endpoint.describe().ticket)

    async def _reach_relay(self, endpoint: Endpoint) -> None:
        if not await endpoint.reach_relay():
            log.warning(
                "rank %d has not reached a relay yet. Without one a bare id cannot be found: "
                "give tickets or ID@HOST:PORT, or check IROH_RELAY.",
                self._options.rank,
            )

    def _add_link(self, rank: int, connections: Connections) -> None:
        self._links[rank] = Link(self._options, rank, connections, self._frame, self._lost)

    def _frame(self, rank: int, frame: memoryview) -> None:
        if not self._closed:
            self._on_frame(rank, frame)

    def _lost(self, rank: int, reason: str) -> None:
        if self._meeting and not self._closed:
            # Links that are still on their way get a moment, and then joining ends too.
            fault = f"rank {rank} {reason} before all stages had met. Start the stages again."
            self._loop.call_later(2, self._meeting.fail, fault)
            self._on_lost(rank, reason)

    async def _shut_down(self) -> None:
        try:
            if self._meeting:
                self._meeting.close()
            await asyncio.gather(*(link.close(CLOSE_S) for link in self._links.values()))
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            if self._endpoint:
                with suppress(TimeoutError, iroh.IrohError):
                    await asyncio.wait_for(self._endpoint.inner.close(), 1)
        finally:
            self._endpoint = self._meeting = None
            self._loop.call_soon(self._loop.stop)
