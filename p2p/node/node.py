"""The node: moves frames between links, workers and the scheduler, and does as RingState says."""

import concurrent.futures
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from p2p.errors import P2PError
from p2p.node import exits
from p2p.node.fork_server import ForkServer
from p2p.node.holding import Holding
from p2p.node.pipe import NodePipe
from p2p.node.worker import Worker
from p2p.protocol import handshake, messages
from p2p.protocol.actions import SCHEDULER, Action, Exit, Load, Say, Seek, Send
from p2p.protocol.messages import Abort, Assignment, Hello, ProtocolError
from p2p.protocol.state import RingState
from p2p.settings import Settings
from p2p.transport.mesh import Mesh
from p2p.transport.options import LinkError

log = logging.getLogger(__name__)

TICK_S = 0.5
_WORKERS_END_S = 10


class Node:
    """All but `run` happens on the mesh's event loop."""

    def __init__(
        self,
        settings: Settings,
        holdings: Sequence[Holding],
        forks: ForkServer,
        scheduler: socket.socket | None = None,
    ) -> None:
        """With a pipe to the `scheduler`, it is the leader."""
        self._settings, self._options = settings, settings.link_options
        self._holdings = {holding.settings.rank: holding for holding in holdings}
        self._forks, self._scheduler_end = forks, scheduler
        self._scheduler: NodePipe | None = None
        self._workers: dict[int, Worker] = {}
        self._ranks: dict[str, int] = {}  # by id, of the nodes that are linked
        self._ids: dict[int, str] = {}
        self._host = socket.gethostname()[: messages.MAX_NAME_CHARS]
        self._ending_workers: list[concurrent.futures.Future[str]] = []
        self._failure: str | None = None
        self._is_over = threading.Event()
        self._mesh = Mesh(self._options, self._from_peer, self._unlinked, self._linked, self._leave)

    def run(self) -> None:
        """Until the run is over. Raises P2PError if it ended badly."""
        with self._mesh as mesh:
            self._state = self._first_state(mesh.id)
            mesh.loop.set_exception_handler(self._crashed)
            try:
                self._on_the_loop(self._start)
                mesh.join()
                self._is_over.wait()
            except (LinkError, KeyboardInterrupt) as error:
                self._on_the_loop(self._leave, error)
                self._is_over.wait()
                if isinstance(error, KeyboardInterrupt):
                    raise
            finally:
                concurrent.futures.wait(self._ending_workers, _WORKERS_END_S)
        if self._failure is not None:
            raise P2PError(self._failure)

    def _on_the_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # The run has just ended.
            self._mesh.loop.call_soon_threadsafe(function, *arguments)

    def _first_state(self, own_id: str) -> RingState:
        options = self._options
        planner = handshake.FixedPlanner(self._settings.layers, self._settings.stage_count)
        return RingState(
            own_id,
            options.rank,
            options.linked_ranks,
            Hello([holding.offer for holding in self._holdings.values()]),
            options.rejoin_timeout_s,
            planner.stages_for,
            first_epoch=secrets.randbits(48),  # so that no two leaders use the same
        )

    def _start(self) -> None:
        if self._scheduler_end is not None:
            gone = partial(self._leave, P2PError("rank 0's scheduler has ended."))
            self._scheduler = NodePipe(self._scheduler_end, partial(self._take, SCHEDULER), gone)
        self._do(self._state.start())
        self._tick()

    # Events.

    def _from_peer(self, rank: int, frame: memoryview) -> None:
        self._take(self._ids[rank], frame)

    def _take(self, sender: str, frame: memoryview) -> None:
        state = self._state
        try:
            header = messages.header_of(frame)
            if header.kind not in messages.ROUTED:
                return self._do(state.receive(sender, messages.decode(frame)))
            target = state.route(state.me if sender == SCHEDULER else sender, header)
        except ProtocolError as error:
            return self._do(state.garbled(sender, str(error)))
        if isinstance(target, int):
            self._workers[target].give(frame, time.perf_counter())
        elif target is not None:
            self._send(target, [frame])

    def _linked(self, rank: int, node: str) -> None:
        self._ranks[node], self._ids[rank] = rank, node
        self._do(self._state.linked(node, rank))

    def _unlinked(self, rank: int, reason: str) -> None:
        del self._ranks[node := self._ids.pop(rank)]
        self._do(self._state.unlinked(node, reason))

    def _worker_ended(self, stage: int, abort: Abort) -> None:
        del self._workers[stage]
        self._do(self._state.worker_ended(stage, abort))

    def _assigned(self, stage: int, assignment: Assignment) -> None:
        if stage == 0:  # The scheduler reads the model's config and tokenizer from the same folder.
            self._send(SCHEDULER, messages.encode(assignment))

    def _leave(self, error: BaseException) -> None:
        self._do(self._state.leave(exits.farewell(self._options.rank, error)))

    def _crashed(self, _loop: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        log.debug("%s", context["message"], exc_info=error)
        if "handle" in context:  # a callback, which left its work half done
            self._leave(P2PError(f"its node failed: {error!r} (--log-level debug shows where)."))

    def _tick(self) -> None:
        self._mesh.loop.call_later(TICK_S, self._tick)
        for stage, worker in list(self._workers.items()):
            self._report(stage, worker)
            worker.tick(TICK_S)
        if self._state.plan is None:
            self._do(self._state.waited(TICK_S, self._mesh.giving_up()))
        else:
            self._state.ran(TICK_S)

    def _report(self, stage: int, worker: Worker) -> None:
        if (plan := self._state.plan) is None:
            return
        report = msgspec.structs.replace(worker.report, host=self._host)
        if (rank := self._ranks.get(plan.stages[(stage + 1) % len(plan.stages)].node)) is not None:
            link = self._mesh.status(rank)
            report.direct, report.rtt_s = link.direct, link.rtt_s
            report.bytes_per_s = min(int(link.bytes_per_s or 0), 2**59)
        self._take(self._state.me, memoryview(b"".join(messages.encode(report, plan.epoch, stage))))

    # Actions.

    def _do(self, actions: Iterable[Action]) -> None:
        for action in actions:
            match action:
                case Send(to, message):
                    self._send(to, messages.encode(message))
                case Load(stage, split):
                    self._load(stage, split)
                case Seek(is_on):
                    self._mesh.seek(is_on)
                case Say(text, is_warning):
                    log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
                case Exit(failure):
                    self._exit(failure)

    def _send(self, to: str, parts: Sequence[bytes | memoryview]) -> None:
        if to == SCHEDULER and self._scheduler is not None:
            self._scheduler.send(parts, time.perf_counter())
        elif (rank := self._ranks.get(to)) is not None:
            try:
                self._mesh.send(rank, *parts)
            except LinkError as error:
                self._leave(error)

    def _load(self, stage: int, split: tuple[int, ...]) -> None:
        if stage not in self._holdings:
            return self._leave(P2PError(f"rank 0 gave it stage {stage}, which it did not offer."))
        if outdated := self._workers.get(stage):
            outdated.stop()
        self._workers[stage] = Worker(
            self._holdings[stage],
            split,
            self._forks,
            on_assigned=partial(self._assigned, stage),
            on_frame=partial(self._take, self._state.me),
            on_end=partial(self._worker_ended, stage),
        )

    def _exit(self, failure: str | None) -> None:
        self._failure = failure
        self._ending_workers += filter(None, [worker.stop() for worker in self._workers.values()])
        self._workers.clear()
        self._mesh.close()
        self._is_over.set()
