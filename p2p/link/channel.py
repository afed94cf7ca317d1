"""The ring's typed messages over the mesh, and the one place that knows the run has failed."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

from p2p.errors import P2PError
from p2p.link.mesh import LinkStatus, Mesh
from p2p.link.options import LinkError, LinkOptions
from p2p.ring import messages
from p2p.ring.messages import Abort, Finish, Message, ProtocolError

log = logging.getLogger(__name__)

M = TypeVar("M")
REMIND_S = 30.0
_MAX_REASON_CHARS = 4000


class RingBroken(P2PError):
    """A stage or a link failed. The message names it."""


@dataclass(frozen=True, slots=True)
class Received(Generic[M]):
    sender: int
    message: M
    at: float  # time.perf_counter() on arrival
    size: int = 0  # of its frame, in bytes


class Channel:
    """Leaving it tells every neighbour how the run ended, so none blames the wrong stage."""

    def __init__(self, options: LinkOptions, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is called once, from any thread, with the first reason for giving up."""
        self.rank = options.rank
        self.stages = options.world_size
        self._neighbours = options.linked_ranks
        self._on_failure = on_failure
        self._inbox: queue.SimpleQueue[Received[Any] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._joined = self._ended = False
        self._mesh = Mesh(options, self._on_frame, self._on_lost)

    def join(self) -> None:
        try:
            self._mesh.join()
        except LinkError:
            self.check()
            raise
        self._joined = True

    def send(self, rank: int, message: Message) -> None:
        self._mesh.send(rank, *messages.encode(message))

    def link_status(self, rank: int) -> LinkStatus:
        """How the link to a neighbour is doing. It only reads counters, so call it freely."""
        return self._mesh.status(rank)

    def tell_neighbours(self, message: Message) -> None:
        for rank in self._neighbours:
            with suppress(KeyError):  # a stage that gives up early may lack some of its links
                self.send(rank, message)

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
                received = self._inbox.get(timeout=REMIND_S if waiting_for else None)
                break
            log.info("waiting for %s [%d s]", waiting_for, waits * REMIND_S)
        self.check()
        assert received is not None
        if not isinstance(received.message, kinds):
            name = type(received.message).__name__
            raise ProtocolError(f"rank {received.sender} sent a {name} message out of turn.")
        return received

    def has_message(self) -> bool:
        return not self._inbox.empty()

    def check(self) -> None:
        if self._failure is not None:
            raise RingBroken(self._failure)

    def fail(self, reason: str) -> None:
        """Give up, from any thread. The first reason stands."""
        if self._end(Abort(reason), reason):
            self._inbox.put(None)
            self._on_failure(reason)
            if not self._joined:
                self._mesh.close()

    def _end(self, farewell: Abort | Finish, failure: str | None = None) -> bool:
        with self._lock:
            if self._ended:
                return False
            self._ended, self._failure = True, failure
        self.tell_neighbours(farewell)
        return True

    def _on_frame(self, sender: int, frame: memoryview) -> None:
        arrived = time.perf_counter()
        try:
            message = messages.decode(frame, sender, self.rank, self.stages)
        except ProtocolError as error:
            self.fail(str(error))
            return
        if isinstance(message, Abort):
            text = message.reason[:_MAX_REASON_CHARS]
            self.fail("".join(c if c.isprintable() else " " for c in text))
        elif not isinstance(message, Finish) or self._end(message):
            self._inbox.put(Received(sender, message, arrived, len(frame)))

    def _on_lost(self, rank: int, reason: str) -> None:
        self.fail(f"rank {rank} is gone: it {reason}.")

    def __enter__(self) -> "Channel":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self._end(Finish())
        elif isinstance(error, KeyboardInterrupt):
            self._end(Abort(f"rank {self.rank} was interrupted."))
        elif "rank " in str(error):
            self._end(Abort(str(error)))
        else:
            self._end(Abort(f"rank {self.rank} stopped: {error}"))
        self._mesh.close()
