"""The scheduler's end of the ring: a pipe to the leader's node."""

import itertools
import logging
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from p2p.errors import P2PError
from p2p.node.pipe import Pipe
from p2p.protocol import messages
from p2p.protocol.audit_messages import Settle, Settled, Uncached
from p2p.protocol.messages import Abort, Assignment, Drafted, Message, Plan, ProtocolError, Report

log = logging.getLogger(__name__)

REMIND_S = 30.0
_MAX_SUGGESTIONS = 1024


class RingBroken(P2PError):
    """A stage or a link failed, and the run is over. The message names it."""


class StageLost(P2PError):
    """The plan is void. Call `join` to go on."""


class Received(NamedTuple):
    stage: int
    message: Any
    at: float  # time.perf_counter() as it reached the node
    size: int  # of its frame, in bytes


class Ring:
    """One thread sends and receives. Any other may look at it, or `fail` it."""

    def __init__(
        self,
        node: socket.socket,
        stages: int | None,
        on_failure: Callable[[str], None],
        node_ending: Callable[[], str],
    ) -> None:
        """`on_failure` is called once, from any thread, with the first reason for giving up.

        A pool has no fixed number of `stages`.
        """
        self.is_pool = stages is None
        self.stages = stages or 0  # of the plan that was joined
        self.has_run = False
        self.loss: Abort | None = None  # what broke the ring, until it is ready again
        self.crashed: set[int] = set()  # the stages whose workers failed since then
        self.recoveries = 0
        self.is_uncached = False  # whether an audit wants requests that share no prefix
        self._settled: Settled | None = None
        self.plan: Plan | None = None  # the node's latest
        self.joined: Plan | None = None  # the one that the scheduler works on, void or not
        self.reports = [Report() for _ in range(self.stages)]
        self.wake: Callable[[], None] = lambda: None  # called when `receive` need not wait
        self.suggestions: deque[messages.Suggestion] = deque(maxlen=_MAX_SUGGESTIONS)
        self.news = threading.Event()  # set with each of those, and with `wake`
        self._pipe, self._on_failure, self._node_ending = Pipe(node), on_failure, node_ending
        self._assignment: Assignment | None = None
        self._failure: str | None = None
        self._has_ended = False
        self._changed = threading.Condition()
        # Each plan has its own, so that nothing of an earlier one can be taken for an answer.
        self._inbox = self._latest_inbox = queue.SimpleQueue[Received | None]()
        threading.Thread(target=self._listen, name="p2p-ring", daemon=True).start()

    def assignment(self) -> Assignment:
        """Wait until the nodes agree, and the first stage's files are here."""
        with self._changed:
            self._changed.wait_for(lambda: self._assignment or self._failure)
        self.check_failure()
        assert self._assignment is not None
        return self._assignment

    def join(self) -> Plan:
        """Wait for a new plan: at the start, and after each StageLost."""
        with self._changed:
            self._changed.wait_for(lambda: self.plan not in (None, self.joined) or self._failure)
            self.check_failure()
            assert self.plan is not None
            self.joined, self._inbox = self.plan, self._latest_inbox
            self.stages = len(self.plan.stages)
            return self.plan

    def send(self, stage: int, message: Message) -> None:
        assert self.joined is not None
        self._pipe.send(messages.encode(message, self.joined.epoch, stage))

    def tell(self, message: Message) -> None:
        """The node itself, plan or no plan."""
        self._pipe.send(messages.encode(message))

    def settle(self) -> list[str]:
        """Wait for a pool's audits. Returns the members that failed theirs."""
        self.tell(Settle())
        with self._changed:
            self._changed.wait_for(lambda: self._settled or self._failure)
        self.check_failure()
        assert self._settled is not None
        return self._settled.failed

    def receive(self, kind: type, waiting_for: str = "") -> Received:
        """A long wait is logged now and then, if `waiting_for` says what it is for."""
        self.check()
        for waits in itertools.count(1):
            with suppress(queue.Empty):
                received = self._inbox.get(timeout=REMIND_S if waiting_for else None)
                break
            log.info("waiting for %s [%d s]", waiting_for, waits * REMIND_S)
        self.check()
        assert received is not None
        if not isinstance(received.message, kind):
            name = type(received.message).__name__
            raise ProtocolError(f"rank {received.stage} sent a {name} message out of turn.")
        return received

    def has_message(self) -> bool:
        """Or has broken: either way, `receive` will not wait."""
        return not self._inbox.empty()

    def check(self) -> None:
        self.check_failure()
        if self.plan is not self.joined:
            raise StageLost("a stage was lost.")

    def check_failure(self) -> None:
        if self._failure is not None:
            raise RingBroken(self._failure)

    def announce_ready(self) -> set[int]:
        """Every stage has started. Returns those whose workers had failed."""
        with self._changed:
            if (plan := self.joined) is None or plan is not self.plan:
                return set()
            self.recoveries += self.has_run
            crashed, self.crashed, self.has_run, self.loss = self.crashed, set(), True, None
        self.send(0, messages.Ready(plan.epoch))
        return crashed

    def refuse(self, reason: str) -> None:
        """The stages of this plan do not fit together."""
        assert self.joined is not None
        self.send(0, messages.Refusal(self.joined.epoch, reason))

    def lose(self, error: ProtocolError) -> None:
        """A stage has sent nonsense. A pool goes on without it: call `join`."""
        if not self.is_pool:
            raise error
        self.refuse(str(error))

    def fail(self, error: P2PError) -> None:
        self.end(messages.farewell(0, error), str(error))

    def end(self, farewell: Abort | messages.Finish, failure: str | None = None) -> None:
        """Tell the node that the run is over. The first reason stands."""
        with self._changed:
            if self._has_ended:
                return
            self._has_ended, self._failure = True, failure
            self._changed.notify_all()
        self._pipe.send(messages.encode(farewell))
        if failure is not None:
            self._interrupt()
            self._on_failure(failure)

    def _interrupt(self) -> None:
        self._latest_inbox.put(None)
        self._tell_of_news()

    def _tell_of_news(self) -> None:
        self.news.set()
        self.wake()

    def _listen(self) -> None:
        try:
            while True:
                self._hear(*self._pipe.receive())
        except EOFError:
            if not self._has_ended:
                self.fail(P2PError(self._node_ending()))

    def _hear(self, frame: memoryview, at: float) -> None:
        header = messages.header_of(frame)
        try:
            message = messages.decode(frame)
        except ProtocolError as error:
            refusal = messages.Refusal(header.epoch, f"rank {header.stage} sent rank 0 {error}")
            return self._pipe.send(messages.encode(refusal))
        match message:
            case Report():
                self.reports[header.stage] = message
            case Uncached(is_on):
                self.is_uncached = is_on
            case Settled():
                with self._changed:
                    self._settled = message
                    self._changed.notify_all()
            case Drafted(suggestion):
                self.suggestions.append(suggestion)
                self.news.set()
            case Abort(reason, "final"):
                self.fail(P2PError(reason))
            case Abort() | Plan() | Assignment():
                self._change(message)
            case _:
                self._latest_inbox.put(Received(header.stage, message, at, len(frame)))
                self._tell_of_news()

    def _change(self, message: Abort | Plan | Assignment) -> None:
        with self._changed:
            if isinstance(message, Assignment):
                self._assignment = message
            elif isinstance(message, Plan):
                self.plan, self._latest_inbox = message, queue.SimpleQueue()
                if self.is_pool:
                    self.reports = [Report() for _ in message.stages]
            else:
                self.plan, self.loss = None, message
                if message.kind == "failed" and message.culprit is not None:
                    self.crashed.add(message.culprit)
                self._interrupt()
            self._changed.notify_all()
