"""The node: moves frames between links, workers and the scheduler, as its state machine says."""

import concurrent.futures
import logging
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from p2p.errors import P2PError
from p2p.node.fork_server import ForkServer
from p2p.node.pipe import NodePipe
from p2p.node.worker import Worker
from p2p.protocol import messages
from p2p.protocol.actions import SCHEDULER, Action, Exit, Say, Send
from p2p.protocol.messages import Abort, Header, Message, ProtocolError
from p2p.protocol.state import Routing
from p2p.protocol.wire import MAX_NAME_CHARS
from p2p.transport.link import LinkStatus
from p2p.transport.links import Links
from p2p.transport.options import LinkError

log = logging.getLogger(__name__)

TICK_S = 0.5
_WORKERS_END_S = 10


class Node(ABC):
    """All but `run` and `_meet` happens on the links' event loop. Nodes are named by their ids."""

    _links: Links
    _state: Routing

    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._scheduler_end: socket.socket | None = None  # the leader's pipe to it
        self._scheduler: NodePipe | None = None
        self._workers: dict[int, Worker] = {}  # by stage
        self._host = socket.gethostname()[:MAX_NAME_CHARS]
        self._ending_workers: list[concurrent.futures.Future[str]] = []
        self._failure: str | None = None
        self._is_over = threading.Event()

    def run(self) -> None:
        """Until the run is over. Raises P2PError if it ended badly."""
        with self._links as links:
            links.loop.set_exception_handler(self._crashed)
            try:
                self._on_the_loop(self._begin)
                self._meet()
                self._is_over.wait()
            except (P2PError, KeyboardInterrupt) as error:
                self._on_the_loop(self._leave, error)
                self._is_over.wait()
                if isinstance(error, KeyboardInterrupt):
                    raise
            finally:
                concurrent.futures.wait(self._ending_workers, _WORKERS_END_S)
        if self._failure is not None:
            raise P2PError(self._failure)

    def take(self, sender: str, frame: memoryview) -> None:
        state = self._state
        try:
            header = messages.header_of(frame)
            if header.kind not in messages.ROUTED:
                return self._receive(sender, messages.decode(frame))
            target = state.route(state.me if sender == SCHEDULER else sender, header)
            self._pass(sender, header, frame, target)
        except ProtocolError as error:
            self._do(state.garbled(sender, str(error)))

    def _receive(self, sender: str, message: Message) -> None:
        self._do(self._state.receive(sender, message))

    def _pass(self, sender: str, header: Header, frame: memoryview, to: str | int | None) -> None:
        if isinstance(to, str):
            self._send(to, [frame])
        elif to is not None and (worker := self._workers.get(to)):
            worker.give(frame, time.perf_counter())
        else:
            self._dropped()

    def _on_the_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # The run has just ended.
            self._links.loop.call_soon_threadsafe(function, *arguments)

    def _begin(self) -> None:
        if self._scheduler_end is not None:
            gone = partial(self._leave, P2PError("rank 0's scheduler has ended."))
            self._scheduler = NodePipe(self._scheduler_end, partial(self.take, SCHEDULER), gone)
        self._start()
        self._beat()

    def _beat(self) -> None:
        self._links.loop.call_later(TICK_S, self._beat)
        for stage, worker in list(self._workers.items()):
            self._report(stage, worker)
        self._tick()

    def _report(self, stage: int, worker: Worker) -> None:
        if (plan := self._state.plan) is None:
            return
        report = msgspec.structs.replace(worker.report, host=self._host)
        following = [*(each.node for each in plan.stages), self._state.leader or ""][stage + 1]
        if link := self._link_status(following):
            report.direct, report.rtt_s = link.direct, link.rtt_s
            report.bytes_per_s = min(int(link.bytes_per_s or 0), 2**59)
        self.take(self._state.me, memoryview(b"".join(messages.encode(report, plan.epoch, stage))))

    def _leave(self, error: BaseException) -> None:
        self._do(self._state.leave(self._farewell(error)))

    def _crashed(self, _loop: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        log.debug("%s", context["message"], exc_info=error)
        if "handle" in context:  # a callback, which left its work half done
            self._leave(P2PError(f"its node failed: {error!r} (--log-level debug shows where)."))

    def _do(self, actions: Iterable[Action]) -> None:
        for action in actions:
            match action:
                case Send(to, message):
                    self._post(to, message)
                case Say(text, is_warning):
                    log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
                case Exit(failure):
                    self._failure = failure
                    self._end_workers()
                    self._workers.clear()
                    self._links.close()
                    self._is_over.set()
                case _:
                    self._act(action)

    def _post(self, to: str, message: Message) -> None:
        self._send(to, messages.encode(message))

    def _send(self, to: str, parts: Sequence[bytes | memoryview]) -> None:
        if to == SCHEDULER and self._scheduler is not None:
            return self._scheduler.send(parts, time.perf_counter())
        try:
            self._send_to(to, parts)
        except LinkError as error:
            self._leave(error)

    # What differs between a ring of fixed ranks and a pool.

    def _start(self) -> None:  # noqa: B027
        pass

    def _dropped(self) -> None:  # noqa: B027
        """A frame was of no plan that holds."""

    @abstractmethod
    def _meet(self) -> None: ...

    @abstractmethod
    def _tick(self) -> None: ...

    @abstractmethod
    def _act(self, action: Action) -> None: ...

    @abstractmethod
    def _farewell(self, error: BaseException) -> Abort: ...

    @abstractmethod
    def _send_to(self, node: str, parts: Sequence[bytes | memoryview]) -> None: ...

    @abstractmethod
    def _link_status(self, node: str) -> LinkStatus | None: ...

    @abstractmethod
    def _end_workers(self) -> None: ...
