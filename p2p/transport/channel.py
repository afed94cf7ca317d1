"""The ring's typed messages over the mesh, and the one place that knows the ring has broken.

When any link is lost, every stage gives up all of its links and the stages meet again. So no
message from before a loss can arrive after it.
"""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

from p2p.errors import Hopeless, P2PError
from p2p.protocol import messages
from p2p.protocol.messages import Abort, Finish, Message, ProtocolError, Ready, Report
from p2p.protocol.recovery import is_survived
from p2p.transport.mesh import Links, LinkStatus, Mesh
from p2p.transport.options import LinkError, LinkOptions

log = logging.getLogger(__name__)

M = TypeVar("M")
REMIND_S = 30.0
_MAX_REASON_CHARS = 4000


class RingBroken(P2PError):
    """A stage or a link failed, and the run is over. The message names it."""


class StageLost(P2PError):
    """A stage or a link failed, and the stages are meeting again. Call `join` to go on."""


@dataclass(frozen=True, slots=True)
class Received(Generic[M]):
    sender: int
    message: M
    at: float  # time.perf_counter() on arrival
    size: int = 0  # of its frame, in bytes


class _Epoch:
    """From one meeting of the stages to the next loss."""

    links: Links

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[Received[Any] | None] = queue.SimpleQueue()
        self.meeting: Future[None] | None = None  # the first is `Mesh.join`
        self.met = False
        self.lost: str | None = None


class Channel:
    """Leaving it tells every neighbour how the run ended, so none blames the wrong stage."""

    def __init__(self, options: LinkOptions, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is called once, from any thread, with the first reason for giving up."""
        self.rank = options.rank
        self.stages = options.world_size
        self.has_run = False  # whether the ring was ever ready
        self.loss: Abort | None = None  # what broke it, until it is ready again
        self.recoveries = 0
        self.reports: dict[int, Report] = {}  # the latest of each rank
        self.reports_heard = [0] * self.stages
        self.wake: Callable[[], None] = lambda: None  # called when `receive` need not wait
        self._options = options
        self._on_failure = on_failure
        self._lock = threading.RLock()
        self._failure: str | None = None
        self._ended = False
        self._give_up_at = 0.0
        # The caller stays in its epoch until it joins the latest.
        self._epoch = self._latest = epoch = _Epoch()
        self._mesh = Mesh(options, partial(self._on_frame, epoch), partial(self._on_lost, epoch))
        epoch.links = self._mesh.links

    def join(self) -> None:
        """Wait until the stages have met: at the start, and after each StageLost."""
        while True:
            epoch = self._epoch = self._latest
            try:
                if epoch.meeting is not None:
                    epoch.meeting.result()
                elif not epoch.met:
                    self._mesh.join()
            except (LinkError, CancelledError) as error:
                if epoch.meeting is not None:
                    self._met_again(epoch, epoch.meeting)
                if self._failure is not None:
                    raise RingBroken(self._failure) from None
                if epoch is self._latest:
                    raise LinkError(str(error)) from None
            if epoch is self._latest:
                epoch.met = True
                return

    @property
    def is_linked(self) -> bool:
        """Whether this stage has all its links now."""
        return self._latest.met and not self._ended

    @property
    def typed_peer(self) -> str | None:
        return self._mesh.typed

    def send(self, rank: int, message: Message) -> None:
        """After a loss, and until `join`, the message goes nowhere."""
        self._send(self._epoch, rank, message)

    def link_status(self, rank: int) -> LinkStatus:
        """How the link to a neighbour is doing. It only reads counters, so call it freely."""
        return self._epoch.links.by_rank[rank].status()

    def link_to_next(self) -> LinkStatus | None:
        """The same from any thread, and None while there is no such link."""
        link = self._latest.links.by_rank.get(self._options.next_rank)
        return None if link is None else link.status()

    def report(self, report: Report) -> None:
        if self.rank == 0:
            self.reports[0] = report
        elif (epoch := self._latest).met:
            self._send(epoch, 0, report)

    def tell_neighbours(self, message: Message) -> None:
        self._tell(self._epoch, message)

    @overload
    def receive(self, kind: type[M], /, *, waiting_for: str = "") -> Received[M]: ...
    @overload
    def receive(self, *kinds: type, waiting_for: str = "") -> Received[Any]: ...
    def receive(self, *kinds: type, waiting_for: str = "") -> Received[Any]:
        """Wait for the next message, which must be of one of these kinds.

        A long wait is logged now and then, if `waiting_for` says what it is for.
        """
        self.check()
        for waits in itertools.count(1):
            with suppress(queue.Empty):
                received = self._epoch.inbox.get(timeout=REMIND_S if waiting_for else None)
                break
            log.info("waiting for %s [%d s]", waiting_for, waits * REMIND_S)
        self.check()
        assert received is not None
        if not isinstance(received.message, kinds):
            if isinstance(received.message, Finish):
                raise RingBroken("rank 0 ended the run.")
            name = type(received.message).__name__
            raise ProtocolError(f"rank {received.sender} sent a {name} message out of turn.")
        return received

    def has_message(self) -> bool:
        """Or has broken: either way, `receive` will not wait."""
        return not self._epoch.inbox.empty()

    def check_failure(self) -> None:
        if self._failure is not None:
            raise RingBroken(self._failure)

    def check(self) -> None:
        self.check_failure()
        if self._epoch.lost is not None:
            raise StageLost(self._epoch.lost)

    def announce_ready(self) -> None:
        """On rank 0: every stage has started."""
        self.tell_neighbours(Ready())
        self._now_ready(self._epoch)

    def lose(self, abort: Abort) -> None:
        """Break the ring, from any thread, and wait for it to form again if that is allowed."""
        self._on_abort(self._latest, abort)

    def fail(self, error: P2PError) -> None:
        """Give up, from any thread. The first reason stands."""
        self._fail(self._farewell(error))

    def leave(self, reason: str) -> None:
        """Tell the others that this stage goes, and that they should wait for it."""
        self._end(Abort(reason, "stopped", self.rank))

    def _send(self, epoch: _Epoch, rank: int, message: Message) -> None:
        if epoch.lost is None:
            epoch.links.by_rank[rank].send(messages.encode(message))

    def _tell(self, epoch: _Epoch, message: Message) -> None:
        for rank in self._options.linked_ranks:
            with suppress(KeyError):  # a stage that gives up early may lack some of its links
                self._send(epoch, rank, message)

    def _put(self, epoch: _Epoch, received: Received[Any] | None) -> None:
        epoch.inbox.put(received)
        self.wake()

    def _now_ready(self, epoch: _Epoch) -> None:
        with self._lock:
            if epoch.lost is None:
                if self.loss is not None and self.has_run:
                    self.recoveries += 1
                    log.info("the ring has formed again")
                self.has_run, self.loss = True, None

    def _fail(self, abort: Abort) -> None:
        if self._end(abort, abort.reason):
            self._put(self._epoch, None)
            self._on_failure(abort.reason)
            if not self._latest.met:
                self._mesh.close()

    def _end(self, farewell: Abort | Finish, failure: str | None = None) -> bool:
        with self._lock:
            if self._ended:
                return False
            self._ended, self._failure = True, failure
        self._tell(self._latest, farewell)
        return True

    def _on_abort(self, epoch: _Epoch, abort: Abort) -> None:
        timeout_s = self._options.rejoin_timeout_s
        if not (timeout_s and is_survived(abort, self.has_run)):
            self._fail(abort)
            return
        with self._lock:
            if self._ended or epoch.lost is not None:
                return
            self._tell(epoch, abort)
            if self.loss is None or not self.has_run:
                self._give_up_at = time.monotonic() + timeout_s
            left_s = max(0.0, self._give_up_at - time.monotonic())
            latest = _Epoch()
            latest.links = Links(partial(self._on_frame, latest), partial(self._on_lost, latest))
            latest.meeting = self._mesh.meet_again(latest.links, left_s)
            self.loss, self._latest, epoch.lost = abort, latest, abort.reason
        log.warning("%s Waiting up to %.0f s for the ring to form again.", abort.reason, left_s)
        latest.meeting.add_done_callback(partial(self._met_again, latest))
        self._put(epoch, None)

    def _met_again(self, epoch: _Epoch, meeting: Future[None]) -> None:
        if meeting.cancelled():
            return
        if (error := meeting.exception()) is None:
            epoch.met = True
        elif self.loss is not None:
            self._fail(Abort(f"{self.loss.reason} Then {error}", "failed", self.loss.culprit))

    def _on_frame(self, epoch: _Epoch, sender: int, frame: memoryview) -> None:
        arrived = time.perf_counter()
        try:
            message = messages.decode(frame, sender, self.rank, self.stages)
        except ProtocolError as error:
            self._on_abort(epoch, Abort(str(error), "failed", sender))
            return
        match message:
            case Abort(reason):
                text = reason[:_MAX_REASON_CHARS]
                message.reason = "".join(c if c.isprintable() else " " for c in text)
                self._on_abort(epoch, message)
            case Report():
                self.reports[sender] = message
                self.reports_heard[sender] += 1
            case Ready():
                self._now_ready(epoch)
            case Finish():
                if self._end(message):
                    self._put(epoch, Received(sender, message, arrived))
            case _:
                self._put(epoch, Received(sender, message, arrived, len(frame)))

    def _on_lost(self, epoch: _Epoch, rank: int, reason: str) -> None:
        self._on_abort(epoch, Abort(f"rank {rank} is gone: it {reason}.", "left", rank))

    def _farewell(self, error: BaseException) -> Abort:
        rank = self.rank
        if isinstance(error, KeyboardInterrupt):
            return Abort(f"rank {rank} was interrupted.", "stopped" if rank else "final", rank)
        reason = str(error) if "rank " in str(error) else f"rank {rank} stopped: {error}"
        return Abort(reason, "final" if isinstance(error, Hopeless) else "failed", rank)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        farewell = Finish() if error is None else self._farewell(error)
        try:
            if self._end(farewell) and self._latest.meeting is not None:
                if isinstance(farewell, Finish):
                    self._mesh.call_off(f"rank {self.rank} ended the run.")
                elif farewell.kind == "final":
                    self._mesh.call_off(farewell.reason)
        finally:
            self._mesh.close()
