"""The node of a stage whose rank was given by hand. It does as RingState says."""

import secrets
import socket
from collections.abc import Sequence
from functools import partial

import msgspec

from p2p.errors import P2PError
from p2p.node import exits
from p2p.node.fork_server import ForkServer
from p2p.node.holding import Holding
from p2p.node.node import TICK_S, Node
from p2p.node.worker import Worker
from p2p.protocol import handshake
from p2p.protocol.actions import SCHEDULER, Action, Load, Seek
from p2p.protocol.messages import Abort, Assignment, Hello
from p2p.protocol.state import RingState
from p2p.settings import Settings
from p2p.transport.mesh import LinkStatus, Mesh


class FixedNode(Node):
    _state: RingState

    def __init__(
        self,
        settings: Settings,
        holdings: Sequence[Holding],
        forks: ForkServer,
        scheduler: socket.socket | None = None,
    ) -> None:
        """With a pipe to the `scheduler`, it is the leader."""
        self._options = options = settings.link_options
        self._holdings = {holding.settings.rank: holding for holding in holdings}
        self._ranks: dict[str, int] = {}  # by id, of the nodes that are linked
        self._ids: dict[int, str] = {}
        self._links = self._mesh = Mesh(
            options, self._heard, self._unlinked, self._linked, self._leave
        )
        super().__init__(forks)
        self._scheduler_end = scheduler
        self._state = RingState(
            self._mesh.id,
            options.rank,
            options.linked_ranks,
            Hello([holding.offer for holding in holdings]),
            options.rejoin_timeout_s,
            handshake.FixedPlanner(settings.layers, settings.stage_count).stages_for,
            first_epoch=secrets.randbits(48),  # so that no two leaders use the same
        )

    @property
    def _has_draft_head(self) -> bool:
        return bool(self._state.plan and self._state.plan.stages[-1].has_draft_head)

    def _start(self) -> None:
        self._do(self._state.start())

    def _meet(self) -> None:
        self._mesh.join()

    # Events.

    def _heard(self, rank: int, frame: memoryview) -> None:
        self.take(self._ids[rank], frame)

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
            has_head = self._has_draft_head
            self._post(SCHEDULER, msgspec.structs.replace(assignment, has_draft_head=has_head))

    def _tick(self) -> None:
        for worker in list(self._workers.values()):
            worker.tick(TICK_S)
        if self._state.plan is None:
            self._do(self._state.waited(TICK_S, self._mesh.giving_up()))
        else:
            self._state.ran(TICK_S)

    def _farewell(self, error: BaseException) -> Abort:
        return exits.farewell(self._options.rank, error)

    # Actions.

    def _act(self, action: Action) -> None:
        match action:
            case Load(stage, split):
                self._load(stage, split)
            case Seek(is_on):
                self._mesh.seek(is_on)

    def _load(self, stage: int, split: tuple[int, ...]) -> None:
        if (holding := self._holdings.get(stage)) is None:
            return self._leave(P2PError(f"rank 0 gave it stage {stage}, which it did not offer."))
        if outdated := self._workers.get(stage):
            outdated.stop()
        self._workers[stage] = Worker(
            holding.settings,
            stage,
            partial(holding.prepare, split, self._has_draft_head),
            self._forks,
            on_frame=partial(self.take, self._state.me),
            on_end=partial(self._worker_ended, stage),
            on_assigned=partial(self._assigned, stage),
        )

    def _send_to(self, node: str, parts: Sequence[bytes | memoryview]) -> None:
        if (rank := self._ranks.get(node)) is not None:
            self._mesh.send(rank, *parts)

    def _link_status(self, node: str) -> LinkStatus | None:
        return self._mesh.status(self._ranks[node]) if node in self._ranks else None

    def _end_workers(self) -> None:
        self._ending_workers += filter(None, [worker.stop() for worker in self._workers.values()])
