"""The links of a stage that has a fixed rank."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from p2p.transport.endpoint import Endpoint, id_at
from p2p.transport.identity import id_of, stage_key
from p2p.transport.link import CLOSED_CLEANLY, Connections, Link, LinkStatus
from p2p.transport.links import CLOSE_S, Links
from p2p.transport.meeting import Meeting
from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.peers import Peer, check_own_id, given_peers, parse_peers
from p2p.transport.terminal import Terminal, open_terminal

__all__ = ["CLOSED_CLEANLY", "LinkStatus", "Mesh"]

log = logging.getLogger(__name__)


class Mesh(Links):
    """Links to this rank's neighbours on the ring, and between rank 0 and every other rank.

    Callbacks run on `loop`, perhaps before `join` returns, and never after `close`.
    `on_frame(rank, frame)` gets a writable buffer to keep; if it raises, that link is lost.
    `on_lost(rank, reason)` comes once for a link, after its last frame. The reason reads on from
    "rank 1 ", and is CLOSED_CLEANLY if that rank called `close`.
    """

    def __init__(
        self,
        options: LinkOptions,
        on_frame: Callable[[int, memoryview], None],
        on_lost: Callable[[int, str], None],
        on_link: Callable[[int, str], None] = lambda rank, id_: None,
        on_fault: Callable[[LinkError], None] | None = None,
    ) -> None:
        """With `on_fault`, lost links are opened again, and it hears why if they cannot be."""
        super().__init__()
        self._options, self._on_frame, self._on_lost = options, on_frame, on_lost
        self._on_link, self._on_fault = on_link, on_fault
        self._links: dict[int, Link] = {}
        self._is_seeking = False
        self._rejoining: asyncio.Task[None] | None = None
        self._meeting: Meeting | None = None

    @cached_property
    def id(self) -> str:
        return id_of(self._secret) if self._options.world_size > 1 else "alone"

    @cached_property
    def _secret(self) -> bytes:
        given = given_peers(self._options)
        next_id = given[self._options.next_rank].id if given else None
        return self._held.enter_context(stage_key(self._options, next_id))

    def join(self) -> None:
        """Meet the other stages. Returns when this rank's links are up, or raises LinkError."""
        options = self._options
        if options.world_size == 1:
            return
        given = given_peers(options)
        check_own_id(given, self.id, options)
        if given or options.rendezvous:
            self._submit(self._meet(self._secret, given)).result()
        else:
            self._join_by_asking(self._secret)

    def seek(self, is_on: bool) -> None:
        """On the loop. While it is on, this stage helps others to meet, even with all its links."""
        self._is_seeking = is_on
        if meeting := self._meeting:
            meeting.is_held = is_on
            if is_on and not meeting.is_joining:
                self._rejoining = asyncio.create_task(self._report_fault(meeting.join_again()))

    def giving_up(self) -> str:
        """On the loop: what to say if the rejoin timeout ends now."""
        if self._meeting is None:
            return "its stages did not start again."
        return self._meeting.giving_up(self._options.rejoin_timeout_s, "rejoin")

    def send(self, rank: int, *parts: bytes | memoryview) -> None:
        """Queue one frame, the parts joined. They must be contiguous, and stay unchanged."""
        self._links[rank].send(parts)

    def status(self, rank: int) -> LinkStatus:
        return self._links[rank].status()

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
            joined = self._submit(meeting.join(options.join_timeout_s))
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
                    return given
            except LinkError as error:
                terminal.say(f"{error}\n")
        return {}

    # The rest runs on the link thread.

    async def _open(self, secret: bytes) -> tuple[Endpoint, Meeting]:
        self._endpoint = await Endpoint.bind(self._options, secret)
        self._meeting = Meeting(self._options, self._endpoint, self._add_link)
        self._meeting.is_held = self._is_seeking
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

    async def _report_fault(self, joining: Coroutine[Any, Any, None]) -> None:
        assert self._on_fault is not None
        try:
            await joining
        except LinkError as error:
            self._on_fault(error)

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

    def _add_link(self, rank: int, connections: Connections, has_failed_before: bool) -> None:
        options = self._options
        if has_failed_before:
            options = replace(options, healthy_silence_s=None)
        name = f"from rank {options.rank} to rank {rank}"
        heard = partial(self._frame, rank), partial(self._lost, rank)
        assert self._endpoint is not None
        link = self._links[rank] = Link(self._endpoint, options, name, connections, *heard)
        if rank == options.next_rank:
            link.keep_windows_open()
        if not self._closed:
            self._on_link(rank, id_at(connections[0][0]))

    def _frame(self, rank: int, frame: memoryview) -> None:
        if not self._closed:
            self._on_frame(rank, frame)

    def _lost(self, rank: int, reason: str) -> None:
        if self._closed or self._meeting is None:
            return
        if self._on_fault is None:
            # Links that are still on their way get a moment, and then joining ends too.
            fault = f"rank {rank} {reason} before all stages had met. Start the stages again."
            self.loop.call_later(2, self._meeting.fail, fault)
        else:
            self._meeting.lose(rank)
        self._on_lost(rank, reason)

    async def _hang_up(self) -> None:
        if self._meeting:
            self._meeting.close()
        self._meeting = self._rejoining = None
        await asyncio.gather(*(link.close(CLOSE_S) for link in self._links.values()))
