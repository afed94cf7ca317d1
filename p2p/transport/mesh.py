"""All of a stage's links, behind blocking calls that any thread may make."""

import asyncio
import atexit
import concurrent.futures
import logging
import sys
import threading
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self, TypeVar

from p2p.transport.endpoint import Endpoint
from p2p.transport.identity import id_of, stage_key
from p2p.transport.link import CLOSED_CLEANLY, Connections, Link, LinkStatus, OnFrame, OnLost
from p2p.transport.meeting import LINGER_S, Meeting
from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.peers import Peer, check_own_id, given_peers, parse_peers
from p2p.transport.priority import wake_promptly
from p2p.transport.terminal import Terminal, open_terminal

__all__ = ["CLOSED_CLEANLY", "LinkStatus", "Links", "Mesh"]

log = logging.getLogger(__name__)

# How long a busy Python thread may keep the link thread waiting. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0002
CLOSE_S = 10
DISCARD_S = 3  # for the links of a broken ring, whose last frame says why
SETTLE_S = 0.1  # before meeting again, for the others to hear that the ring broke

T = TypeVar("T")


class Links:
    """The links that one meeting opens. Once muted, they are heard from no more."""

    def __init__(self, on_frame: OnFrame, on_lost: OnLost) -> None:
        self.by_rank: dict[int, Link] = {}
        self.muted = False
        self._on_frame, self._on_lost = on_frame, on_lost

    def frame(self, rank: int, frame: memoryview) -> None:
        if not self.muted:
            self._on_frame(rank, frame)

    def lost(self, rank: int, reason: str) -> None:
        if not self.muted:
            self._on_lost(rank, reason)

    async def close(self, timeout_s: float) -> None:
        await asyncio.gather(*(link.close(timeout_s) for link in self.by_rank.values()))


class Mesh:
    """Links to this rank's neighbours on the ring, and between rank 0 and every other rank.

    Both callbacks run on the link thread, perhaps before `join` returns, and never after
    `close`. `on_frame(rank, frame)` gets a writable buffer to keep; if it raises, that link is
    lost. `on_lost(rank, reason)` comes once for a link, after its last frame. The reason reads
    on from "rank 1 ", and is CLOSED_CLEANLY if that rank called `close`.
    """

    def __init__(self, options: LinkOptions, on_frame: OnFrame, on_lost: OnLost) -> None:
        self._options = options
        self.links = Links(on_frame, on_lost)
        self.typed: str | None = None  # the next stage, if the user gave it at the terminal
        self._joining: concurrent.futures.Future[None] | None = None
        self._discarding: set[asyncio.Task[None]] = set()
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
        given = given_peers(options)
        next_id = given[options.next_rank].id if given else None
        secret = self._held.enter_context(stage_key(options, next_id))
        check_own_id(given, id_of(secret), options)
        sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_INTERVAL_S))
        try:
            if given or options.rendezvous:
                self._start_joining(self._meet(secret, given)).result()
            else:
                self._join_by_asking(secret)
        except concurrent.futures.CancelledError:
            raise LinkError("the links were closed before the stages had met.") from None

    def meet_again(self, links: Links, timeout_s: float) -> concurrent.futures.Future[None]:
        """Give up every link, and open new ones with whoever then holds each rank.

        The endpoint stays, and with it this stage's id and port.
        """
        old, self.links = self.links, links
        old.muted = True
        if self._joining is not None:
            self._joining.cancel()
        return self._start_joining(self._meet_again(old, links, timeout_s))

    def call_off(self, reason: str) -> None:
        """Tell the stages that wait to meet again that the run is over."""
        joining = self._joining
        if joining is not None and not joining.done():
            with suppress(concurrent.futures.CancelledError):
                self._submit(self._call_off(reason))
                concurrent.futures.wait([joining], LINGER_S + 1)

    def send(self, rank: int, *parts: bytes | memoryview) -> None:
        """Queue one frame, the parts joined. They must be contiguous, and stay unchanged."""
        self.links.by_rank[rank].send(parts)

    def status(self, rank: int) -> LinkStatus:
        return self.links.by_rank[rank].status()

    def close(self) -> None:
        """Deliver what is queued, waiting CLOSE_S at most, then hang up."""
        with self._closing:
            first, self._closed = not self._closed, True
            self.links.muted = True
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
            joined = self._start_joining(meeting.join(options.join_timeout_s))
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
                    check_own_id(given, me.id, options)
                    self.typed = typed
                    return given
            except LinkError as error:
                terminal.say(f"{error}\n")
        return {}

    def _start_joining(self, job: Coroutine[Any, Any, None]) -> concurrent.futures.Future[None]:
        self._joining = joining = self._submit(job)
        return joining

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
        self._meeting = Meeting(self._options, self._endpoint, partial(self._add_link, self.links))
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
            await meeting.join(self._options.join_timeout_s)
        finally:
            announcing.cancel()

    async def _meet_again(self, old: Links, links: Links, timeout_s: float) -> None:
        assert self._endpoint and self._meeting
        before = self._meeting.roster
        self._meeting.close()
        meeting = Meeting(self._options, self._endpoint, partial(self._add_link, links), before)
        self._meeting = meeting
        discarding = asyncio.create_task(old.close(DISCARD_S))
        self._discarding.add(discarding)
        discarding.add_done_callback(self._discarding.discard)
        await asyncio.sleep(SETTLE_S)
        await meeting.join(timeout_s)

    async def _call_off(self, reason: str) -> None:
        if self._meeting:
            self._meeting.fail(reason, final=True)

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

    def _add_link(self, links: Links, rank: int, connections: Connections) -> None:
        lost = partial(self._lost, links)
        links.by_rank[rank] = Link(self._options, rank, connections, links.frame, lost)

    def _lost(self, links: Links, rank: int, reason: str) -> None:
        if self._meeting and not links.muted:
            # Links that are still on their way get a moment, and then joining ends too.
            fault = f"rank {rank} {reason} before all stages had met. Start the stages again."
            self._loop.call_later(2, self._meeting.fail, fault)
            links.lost(rank, reason)

    async def _shut_down(self) -> None:
        try:
            if self._meeting:
                self._meeting.close()
            await asyncio.gather(self.links.close(CLOSE_S), *self._discarding)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            if self._endpoint:
                await self._endpoint.close()
        finally:
            # Each of these would keep the UDP port bound.
            self._endpoint = self._meeting = self._joining = None
            self._loop.call_soon(self._loop.stop)
