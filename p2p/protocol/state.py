"""The life of a ring, as one node sees it: start-up, loss, and each new plan. No I/O.

Events come in as calls, and actions go out as their results. Starting and recovering are one path:

1. A node that has all its links sends the leader a Hello, which stands until it sends an Abort.
2. With a Hello from every node, the leader sends a Plan of a new epoch. Nodes start the workers
   that it needs and that do not run already.
3. The scheduler takes every worker through vLLM's start-up, and says Ready.
4. Any loss makes the plan void. Frames carry their epoch, so those of a void plan go nowhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from p2p.errors import P2PError
from p2p.protocol import messages as m
from p2p.protocol.actions import SCHEDULER, Action, Exit, Load, Say, Seek, Send
from p2p.protocol.messages import Abort, Header, Hello, Plan, ProtocolError

MAX_RESTARTS, RESTARTS_WITHIN_S = 3, 3600
_MAX_REASON_CHARS = 4000

# Takes each node's id and hello, in the order of their ranks. Raises P2PError if they cannot work.
Planner = Callable[[Sequence[tuple[str, Hello]]], tuple[m.Stage, ...]]


def cleaned(text: str) -> str:
    """A peer's words, fit to be shown."""
    return "".join(c if c.isprintable() else " " for c in text[:_MAX_REASON_CHARS])


class Routing(ABC):
    """What every node has, on a ring of fixed ranks or in a pool: a plan to pass frames on by."""

    def __init__(self, me: str, leader: str | None) -> None:
        self.me, self.leader = me, leader
        self.plan: Plan | None = None
        self.has_ended = False

    def route(self, sender: str, header: Header) -> str | int | None:
        """Where a step, call or answer goes: to a node, the scheduler, or a stage that is here.

        None if it is of a plan that is void.
        """
        plan, kind, stage = self.plan, header.kind, header.stage
        if plan is None or header.epoch != plan.epoch:
            return None
        stages = plan.stages
        if stage < len(stages) and (kind not in (m.Result, m.Drafted) or stage == len(stages) - 1):
            if kind is m.Step or kind is m.Call:
                source = stages[stage - 1].node if kind is m.Step and stage else self.leader
                if sender == source and self.me in (sender, stages[stage].node):
                    return stage if stages[stage].node == self.me else stages[stage].node
            elif sender == stages[stage].node and self.me in (sender, self.leader):
                return SCHEDULER if self.me == self.leader else self.leader
        raise ProtocolError(f"a {kind.__name__} message that is not its to send.")

    @abstractmethod
    def receive(self, sender: str, message: m.Message) -> list[Action]: ...

    @abstractmethod
    def garbled(self, sender: str, problem: str) -> list[Action]:
        """`problem` reads on from "it sent"."""

    @abstractmethod
    def leave(self, farewell: Abort) -> list[Action]: ...


class RingState(Routing):
    def __init__(
        self,
        me: str,
        rank: int,
        linked_ranks: Collection[int],
        hello: Hello,
        rejoin_timeout_s: float,
        planner: Planner,
        first_epoch: int = 0,
    ) -> None:
        """Rank 0 is the leader. `linked_ranks` are those that this node needs links to."""
        super().__init__(me, me if rank == 0 else None)
        self.loss: Abort | None = None  # what broke the ring, until it is ready again
        self.has_run = False
        self._rank, self._linked_ranks, self._hello = rank, linked_ranks, hello
        self._timeout_s = self._left_s = rejoin_timeout_s
        self._now_s = 0.0
        self._links: dict[str, int] = {}  # each linked node's rank
        self._is_present = False  # whether our Hello stands
        self._farewells: dict[str, Abort] = {}  # of neighbours whose links are about to close
        self._workers: dict[int, tuple[int, ...]] = {}  # by stage, the cut that each has loaded
        self._crashes: dict[int, list[float]] = {}
        # The leader's alone.
        self._planner, self._epoch = planner, first_epoch
        self._hellos: dict[str, Hello] = {}
        self._is_refused = False  # these same hellos would fail again

    def start(self) -> list[Action]:
        return [Seek(True), *self._advance()]

    def linked(self, node: str, rank: int) -> list[Action]:
        self._links[node] = rank
        if rank == 0:
            self.leader = node
        return self._advance()

    def unlinked(self, node: str, reason: str) -> list[Action]:
        """`reason` reads on from "it"."""
        rank = self._links.pop(node)
        self._hellos.pop(node, None)
        gone = Abort(f"rank {rank} is gone: it {reason}.", "left", rank)
        return self._lose_here(self._farewells.pop(node, gone))

    def worker_ended(self, stage: int, abort: Abort) -> list[Action]:
        del self._workers[stage]
        if abort.kind == "failed":
            earlier = self._crashes.get(stage, [])
            recent = [at for at in earlier if self._now_s - at < RESTARTS_WITHIN_S]
            if len(recent) >= MAX_RESTARTS:
                return self._end(abort)
            self._crashes[stage] = [*recent, self._now_s]
        return self._lose_here(abort)

    def ran(self, seconds: float) -> None:
        self._now_s += seconds

    def waited(self, seconds: float, giving_up: str) -> list[Action]:
        """Time has passed with no plan. `giving_up` says for whom, should it be too long."""
        self.ran(seconds)
        if self.loss is None:
            return []
        self._left_s -= seconds
        if self._left_s > 0:
            return []
        return self._end(Abort(f"{self.loss.reason} Then {giving_up}", "failed", self.loss.culprit))

    def leave(self, farewell: Abort) -> list[Action]:
        return self._end(farewell)

    def garbled(self, sender: str, problem: str) -> list[Action]:
        rank = self._links.get(sender, self._rank)
        abort = Abort(f"rank {rank} sent rank {self._rank} {problem}", "failed", rank)
        # A node of another version cannot read the answer either, and so stops.
        answer: list[Action] = [Send(sender, abort)] if self._hellos.get(sender) is None else []
        return answer * (self._rank == 0 and sender in self._links) + self._lose_here(abort)

    def receive(self, sender: str, message: m.Message) -> list[Action]:
        if self.has_ended:
            return []
        if isinstance(message, Abort):
            message = replace(message, reason=cleaned(message.reason))
        if sender == SCHEDULER:
            return self._from_scheduler(message)
        if self._rank == 0:
            return self._from_follower(sender, message)
        if sender == self.leader:
            return self._from_leader(sender, message)
        return self._from_neighbour(sender, message)

    def _from_scheduler(self, message: m.Message) -> list[Action]:
        is_current = self.plan is not None and getattr(message, "epoch", None) == self.plan.epoch
        match message:
            case m.Ready() if is_current:
                return self._to_all(message) + self._run()
            case m.Refusal(_, reason) if is_current:
                return self._refuse(reason)
            case m.Pardon():
                self._crashes.clear()
                return self._to_all(message)
            case m.Finish() | Abort():
                return self._end(message)
        return []

    def _from_follower(self, sender: str, message: m.Message) -> list[Action]:
        match message:
            case Hello():
                self._hellos[sender], self._is_refused = message, False
                return self._advance()
            case Abort():
                self._hellos.pop(sender, None)
                return self._lose(message)
        return self._out_of_turn(sender, message)

    def _from_leader(self, sender: str, message: m.Message) -> list[Action]:
        match message:
            case Plan():
                # If our Hello no longer stands, the leader is about to hear so.
                return self._adopt(message) if self._is_present else []
            case m.Ready(epoch):
                return self._run() if self.plan is not None and self.plan.epoch == epoch else []
            case m.Pardon():
                self._crashes.clear()
                return []
            case Abort():
                return self._lose(message)
        return self._from_neighbour(sender, message)

    def _from_neighbour(self, sender: str, message: m.Message) -> list[Action]:
        match message:
            case Abort() if self._survives(message):
                self._farewells[sender] = message
                return []
            case Abort() | m.Finish():
                return self._end(message)
        return self._out_of_turn(sender, message)

    def _out_of_turn(self, sender: str, message: m.Message) -> list[Action]:
        return self.garbled(sender, f"a {type(message).__name__} message that is not its to send.")

    def _advance(self) -> list[Action]:
        """Take the next step towards a plan, if nothing is missing for it."""
        if self.has_ended or self.plan or len(self._links) < len(self._linked_ranks):
            return []
        if self._rank > 0:
            assert self.leader is not None
            was_present, self._is_present = self._is_present, True
            return [] if was_present else [Send(self.leader, self._hello)]
        if len(self._hellos) < len(self._links) or self._is_refused:
            return []
        others = sorted(self._hellos.items(), key=lambda pair: self._links[pair[0]])
        try:
            stages = self._planner([(self.me, self._hello), *others])
        except P2PError as error:
            return self._refuse(str(error))
        self._epoch += 1
        plan = Plan(self._epoch, stages)
        return [*self._to_all(plan), Send(SCHEDULER, plan), *self._adopt(plan)]

    def _adopt(self, plan: Plan) -> list[Action]:
        self.plan, split = plan, plan.split
        own = [number for number, stage in enumerate(plan.stages) if stage.node == self.me]
        loads = [Load(stage, split) for stage in own if self._workers.get(stage) != split]
        self._workers |= dict.fromkeys(own, split)
        return [Seek(False), *loads]

    def _run(self) -> list[Action]:
        has_recovered = self.has_run and self.loss is not None
        self.has_run, self.loss = True, None
        return [Say("the ring has formed again", False)] if has_recovered else []

    def _survives(self, abort: Abort) -> bool:
        """An error before the ring ever ran is a mistake in how it was started.

        One after that may be a newcomer's, and must not cost the others their weights.
        """
        is_a_loss = abort.kind in ("left", "stopped") or (abort.kind == "failed" and self.has_run)
        return is_a_loss and self._timeout_s > 0

    def _lose_here(self, abort: Abort) -> list[Action]:
        """A loss that the leader may not know of."""
        if self._rank == 0 or not self._is_present or not self._survives(abort):
            return self._lose(abort)
        assert self.leader is not None
        self._is_present = False
        return [Send(self.leader, abort), *self._lose(abort)]

    def _lose(self, abort: Abort) -> list[Action]:
        if self.has_ended or not self._survives(abort):
            return self._end(abort)
        if self.plan is None and self.loss is not None:
            return self._advance()  # The first reason stands.
        if self.loss is None or not self.has_run:
            self._left_s = self._timeout_s
        self.plan, self.loss = None, abort
        waiting = f"Waiting up to {self._left_s:.0f} s for the ring to form again."
        actions: list[Action] = [Say(f"{abort.reason} {waiting}", True), Seek(True)]
        if self._rank == 0:
            # What the leader has survived is no reason for a newcomer to stop.
            actions += [Send(SCHEDULER, abort), *self._to_all(replace(abort, kind="left"))]
        return actions + self._advance()

    def _refuse(self, reason: str) -> list[Action]:
        """The nodes cannot work together. Those that have not run stop, and the others wait."""
        abort, self._is_refused = Abort(reason), True
        if not self._survives(abort):
            return self._end(abort)
        said: list[Action] = [Say(reason, True)] if self.plan is None else []
        return self._to_all(abort) + said + self._lose(abort)

    def _end(self, farewell: Abort | m.Finish) -> list[Action]:
        """Neighbours hear the reason before the links close, so none blames the wrong node."""
        if self.has_ended:
            return []
        self.has_ended, self.plan = True, None
        if isinstance(farewell, m.Finish):
            return [*self._to_all(farewell), Exit(None)]
        last_word = Send(SCHEDULER, replace(farewell, kind="final"))
        return [*self._to_all(farewell), *[last_word] * (self._rank == 0), Exit(farewell.reason)]

    def _to_all(self, message: m.Message) -> list[Action]:
        return [Send(node, message) for node in self._links]
