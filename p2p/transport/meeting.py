"""Brings the stages together.

Each stage keeps asking the next for its roster, and offers itself plus that answer to whoever
asks. When the answer has come all the way round, the ring is closed and the links are opened.
A disagreement travels the same way, so that every stage stops with the same message.

After a loss the roster goes round again in the same way, and only the missing links are opened.
Those that were there before do not stop for a newcomer's mistakes.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import iroh

from p2p.transport import greeting
from p2p.transport.endpoint import Endpoint, id_at
from p2p.transport.greeting import (
    MAX_FAULT_LETTERS,
    BadGreeting,
    Greeting,
    read_greeting,
    write_greeting,
)
from p2p.transport.link import Connections
from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.peers import Peer, given_peers, printable
from p2p.transport.rendezvous import Rendezvous
from p2p.transport.roster import Roster

log = logging.getLogger(__name__)

ANSWER_S = 10
LINGER_S = 4  # how long a stage that is stopping stays to tell the others why
# Time enough for an earlier run to exit, or a ring to miss the stage that we replace.
REFUSED_S = 25
KNOCK_S = 2
REMINDER_S = 30
MAX_CALLERS = 64
MAX_WARNINGS = 20
BROKEN = (iroh.IrohError, BadGreeting, TimeoutError)


class Meeting:
    def __init__(
        self,
        options: LinkOptions,
        endpoint: Endpoint,
        on_link: Callable[[int, Connections, bool], None],
    ) -> None:
        """`on_link` also learns whether both ends have outlived an earlier link."""
        self._options, self._endpoint, self._on_link = options, endpoint, on_link
        self._id = endpoint.describe().id
        self.roster = Roster(options, self._id)
        self.is_held = False  # whether to go on passing the roster round, with all links up
        self.is_joining = self._again = False
        self._folder = (
            Rendezvous(options.rendezvous, options.rank, options.trusts_folder)
            if options.rendezvous
            else None
        )
        self._following: iroh.Connection | None = None
        self._unlinked = options.linked_ranks
        self._partial: dict[int, Connections] = {}
        self._fault: str | None = None
        self._told: set[str] = set()
        self._largest_world = options.world_size
        self._trouble = ""
        self._warned: set[str] = set()
        self._seekers: list[asyncio.Task[None]] = []
        self._callers: dict[asyncio.Task[None], str | None] = {}
        self._listener = asyncio.create_task(self._listen())

    async def join(self, timeout_s: float) -> None:
        """Return when this rank's links are up, and it is no longer held."""
        self.is_joining = True
        self._start_seeking()
        try:
            await self._wait(timeout_s)
            if self._fault:
                await self._spread_fault()
                raise LinkError(self._fault)
        finally:
            self.is_joining = False
            self._stop_seeking()

    def join_again(self) -> Coroutine[Any, Any, None]:
        self.roster, self._again, self.is_joining = self.roster.renewed(), True, True
        return self.join(math.inf)

    def lose(self, rank: int) -> None:
        """Its link is to be opened again, with whoever then holds that rank."""
        self._unlinked.add(rank)
        self._again = True
        if self._seekers and not self._fault:
            self.roster = self.roster.renewed()
            self._start_seeking()

    def fail(self, fault: str | None) -> None:
        """Stop joining. Nothing that is said after the links are up can stop a stage."""
        if fault and self._unlinked and not self._fault:
            self._fault = fault[:MAX_FAULT_LETTERS]

    def giving_up(self, waited_s: float, timeout: str) -> str:
        options = self._options
        return (
            f"rank {options.rank} gave up after {waited_s:g} s of waiting for {self._awaited()}. "
            f"Check {options.listed_by}, and that every stage is running, or raise the {timeout} "
            "timeout."
        )

    def close(self) -> None:
        for task in (self._listener, *self._seekers, *self._callers):
            task.cancel()
        # A cancelled task refers back to us, and the cycle would keep the UDP port bound.
        del self._listener
        self._partial.clear()
        if self._folder:
            self._folder.withdraw(self._id)

    @property
    def _is_open(self) -> bool:
        return bool(self._unlinked) or self.is_held

    def _start_seeking(self) -> None:
        self._stop_seeking()
        self._seek(self._follow_next())
        for rank in self._options.dialled_ranks:
            self._seek(self._open_link(rank))
        if self._folder:
            self._seek(self._watch_folder(self._folder))
        self._seek(self._confront_rival() if self._options.trusts_folder else self._knock())

    def _stop_seeking(self) -> None:
        while self._seekers:
            self._seekers.pop().cancel()
        self._following = None

    def _seek(self, job: Coroutine[Any, Any, None]) -> None:
        self._seekers.append(asyncio.create_task(job))

    async def _wait(self, timeout_s: float) -> None:
        clock = asyncio.get_running_loop().time
        started = said_at = clock()
        said = ""
        while self._is_open and not self._fault:
            for task in self._seekers:
                if task.done():
                    task.result()
            awaited, waited_s = self._awaited(), clock() - started
            if waited_s > timeout_s:
                raise LinkError(self.giving_up(timeout_s, "join"))
            at_prompt = not (self.roster.given or self._folder)
            if not at_prompt and clock() - said_at > (1 if awaited != said else REMINDER_S):
                log.info("rank %d is waiting for %s [%d s]", self._options.rank, awaited, waited_s)
                said, said_at = awaited, clock()
            await asyncio.sleep(0.02)

    def _awaited(self) -> str:
        rank = self._options.next_rank
        if self.roster.closed and not self._unlinked:
            return "the other ranks to link"
        if self.roster.closed:
            return "a link with rank " + " and rank ".join(map(str, sorted(self._unlinked)))
        if self.roster.ahead:
            return self.roster.gap()
        if peer := self.roster.given.get(rank):
            return f"rank {rank} ({peer}{self._trouble})"
        if self._folder:
            problem = self._folder.unreadable.get(rank, f"no record in {self._folder.folder} yet")
            return f"rank {rank} ({printable(problem)})"
        return f"rank {rank}'s ticket"

    async def _spread_fault(self) -> None:
        roster = self.roster
        for rank in {*roster.given, *roster.learned(), *roster.former} - {self._options.rank}:
            self._seek(self._call_once(rank))
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_S):
                while len(self._told) < self._largest_world - 1:
                    await asyncio.sleep(0.02)

    # Calls that this stage makes.

    async def _follow_next(self) -> None:
        rank = self._options.next_rank
        refused_at = None
        while True:
            connection, peer = await self._endpoint.dial(
                lambda: self.roster.given.get(rank), self._note_trouble
            )
            self._following = connection
            try:
                refusal = await self._ask_until_refused(connection, peer)
                refused_at = refused_at or time.monotonic()
                self._note_trouble("it belongs to a pipeline that is already running")
                self._fail_if_lasting(greeting.no_place(self._options, refusal, peer), refused_at)
            except BROKEN as error:
                self._note_trouble(str(error) or "it stopped answering")
                refused_at = None
            if self._is_open:
                self.roster.ahead = []
            await asyncio.sleep(0.5)

    def _fail_if_lasting(self, fault: str, since: float) -> None:
        if time.monotonic() - since > REFUSED_S + max(0, self._options.silence_timeout_s - 10):
            self.fail(fault)

    async def _ask_until_refused(self, connection: iroh.Connection, peer: Peer) -> Greeting:
        rank = self._options.next_rank
        pause_s, accepted_at = 0.0, time.monotonic()
        while True:
            answer, _ = await self._ask(connection, rank)
            if answer.refused:
                return answer
            if answer.expects:
                # Not fatal at once: the stage before may be starting again with our id.
                problem = greeting.wrong_key(self._options, answer, self._id)
                self._warn(problem)
                if answer.again:
                    self._fail_if_lasting(problem, accepted_at)
            else:
                accepted_at = time.monotonic()
            before = self.roster.ahead
            if self._is_open and not self._fault:
                self.roster.learn(peer, answer.roster)
                self.fail(self.roster.conflict())
            pause_s = 0.03 if self.roster.ahead != before else min(pause_s * 1.2 + 0.01, 0.5)
            await asyncio.sleep(pause_s)

    async def _open_link(self, rank: int) -> None:
        number = 0
        while rank in self._unlinked:
            connection, _ = await self._endpoint.dial(
                lambda: self.roster.peer(rank) if self.roster.closed else None, self._note_trouble
            )
            with suppress(*BROKEN):
                fields = {"number": number, "known_at": self.roster.typed_address(rank)}
                answer, stream = await self._ask(connection, rank, link=True, **fields)
                if answer.link:
                    if number == 0:
                        await self._endpoint.advertise(answer.known_at)
                    self._connected(rank, number, answer, (connection, stream))
                    number += 1
                    continue
            number = 0
            await asyncio.sleep(0.1)

    async def _call_once(self, rank: int) -> None:
        connection, _ = await self._endpoint.dial(lambda: self.roster.peer(rank), lambda _: None)
        with suppress(*BROKEN):
            await self._ask(connection, rank)

    async def _watch_folder(self, folder: Rendezvous) -> None:
        pause_s, listed = 0.02, given_peers(self._options)
        clear_at = time.monotonic()
        while True:
            found = await asyncio.to_thread(folder.exchange, self._endpoint.describe())
            for rank, peer in found.items():
                if peer.id == self._id:
                    continue
                if not listed:
                    self.roster.given[rank] = peer
                elif rank in listed and listed[rank].id == peer.id:
                    self.roster.given[rank] = peer.merged(listed[rank])
            if self._again or self._options.next_rank not in folder.foreign:
                clear_at = time.monotonic()
            else:
                self._fail_if_lasting(
                    f"{folder.unreadable[self._options.next_rank]}, and stages that meet in a "
                    "folder must run as one user. Give this pipeline a P2P_RENDEZVOUS of its own, "
                    "or use a roster (`p2p roster init`) to meet another user's stages.",
                    clear_at,
                )
            # The stage that we follow may have been killed, and a new one started in its place.
            following, named = self._following, self.roster.given.get(self._options.next_rank)
            if following and named and id_at(following) != named.id:
                following.close(0, b"")
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.1, 1)

    async def _knock(self) -> None:
        """Call the stage before, so that it learns our address if that has changed."""
        previous = (self._options.rank - 1) % self._options.world_size
        while True:
            await asyncio.sleep(KNOCK_S)
            if not self.roster.closed and previous != self._options.next_rank:
                await self._call_once(previous)

    async def _confront_rival(self) -> None:
        """Call whoever else wrote our rank's record: mostly an earlier run, which is gone."""
        while True:
            await self._call_once(self._options.rank)
            await asyncio.sleep(0.5)

    async def _ask(
        self, connection: iroh.Connection, rank: int, **fields: Any
    ) -> tuple[Greeting, iroh.BiStream]:
        question = self._greeting(**fields)
        async with asyncio.timeout(ANSWER_S):
            stream = await connection.open_bi()
            await write_greeting(stream, question)
            answer = await read_greeting(stream)
        if question.fault or answer.fault:
            self._told.add(id_at(connection))
        if not answer.refused:
            self._compare(answer, rank)
        return answer, stream

    # Calls that this stage answers.

    async def _listen(self) -> None:
        while incoming := await self._endpoint.inner.accept_next():
            if len(self._callers) >= MAX_CALLERS:
                # The oldest stranger makes way, so that idle callers cannot lock a stage out.
                strangers = (
                    task
                    for task, caller in self._callers.items()
                    if caller is None or self.roster.rank_of(caller) is None
                )
                oldest = next(strangers, next(iter(self._callers)))
                oldest.cancel()
                del self._callers[oldest]
            task = asyncio.create_task(self._serve(incoming))
            self._callers[task] = None
            task.add_done_callback(lambda done: self._callers.pop(done, None))

    async def _serve(self, incoming: iroh.Incoming) -> None:
        connection = None
        try:
            async with asyncio.timeout(ANSWER_S):
                if (connection := await self._endpoint.accept(incoming)) is None:
                    return
            caller = id_at(connection)
            if (task := asyncio.current_task()) in self._callers:
                self._callers[task] = caller
            while True:
                async with asyncio.timeout(ANSWER_S):
                    stream = await connection.accept_bi()
                    question = await read_greeting(stream)
                    answer = self._answer(caller, question)
                    await write_greeting(stream, answer)
                    if answer.link and question.rank in self._unlinked:
                        self._connected(
                            question.rank, question.number, question, (connection, stream)
                        )
                        connection = None
                        if question.number == 0:
                            await self._endpoint.advertise(question.known_at)
                        return
                    await stream.send().finish()
                    await stream.send().stopped()
                    if answer.fault and self.roster.rank_of(caller) is not None:
                        self._told.add(caller)
                    if answer.refused:
                        await asyncio.wait_for(connection.closed(), 1)
                        return
                await asyncio.sleep(0.02)
        except BROKEN as error:
            log.debug("a call ended: %r", error)
        finally:
            if connection:
                connection.close(0, b"")

    def _answer(self, caller: str, question: Greeting) -> Greeting:
        rank = self.roster.rank_of(caller)
        if rank is None and (self.roster.closed or not self._is_open):
            self._warn(f"refused a caller that is not on the roster ({caller[:10]})")
            return self._greeting(refused=True)
        if not self._is_open and (question.link or rank not in (None, question.rank)):
            return self._greeting(refused=True)
        if rank is None:
            return self._answer_stranger(caller, question)
        self._compare(question, rank)
        if question.fault:
            self._told.add(caller)
        expected = rank in self._unlinked - self._options.dialled_ranks
        in_turn = question.number in (0, len(self._partial.get(question.rank, ())))
        if question.link and expected and in_turn and self.roster.closed and not self._fault:
            return self._greeting(link=True, known_at=self.roster.typed_address(rank))
        return self._greeting(roster=self.roster.shared(self._endpoint.describe()))

    def _answer_stranger(self, caller: str, question: Greeting) -> Greeting:
        """A stranger cannot stop this stage, but it may be a stage that was set up wrongly."""
        question.fault, expects = None, None
        problem = greeting.disagreement(self._greeting(), question, None)
        known = None if self._options.trusts_folder else self.roster.peer(question.rank)
        if known and not problem:
            expects = known.id
            problem = f"it says it is rank {question.rank}, but that has the id {expects}."
        if problem:
            self._warn(f"ignoring a call from {caller}: {problem}")
        return self._greeting(roster=self.roster.shared(self._endpoint.describe()), expects=expects)

    # Shared by both.

    def _greeting(self, **fields: Any) -> Greeting:
        basics = greeting.VERSION, self._options.rank, self._options.world_size
        return Greeting(*basics, fault=self._fault, again=self._again, **fields)

    def _compare(self, theirs: Greeting, rank: int) -> None:
        problem = greeting.disagreement(self._greeting(), theirs, rank)
        if problem and self._again:
            self._warn(f"a stage cannot join: {problem}")
            return
        self._largest_world = max(self._largest_world, theirs.world_size)
        self.fail(problem)

    def _connected(
        self,
        rank: int,
        number: int,
        theirs: Greeting,
        opened: tuple[iroh.Connection, iroh.BiStream],
    ) -> None:
        """A caller that starts again from number 0 has given up its earlier connections."""
        self._partial[rank] = [*self._partial.get(rank, [])[:number], opened]
        if len(self._partial[rank]) == self._options.connections_to(rank):
            self._unlinked.discard(rank)
            self._on_link(rank, self._partial.pop(rank), self._again and theirs.again)

    def _note_trouble(self, trouble: str) -> None:
        self._trouble = f": {printable(trouble)}"

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(message)
            log.warning("rank %d: %s", self._options.rank, message)
