"""A pool as a member sees it. No I/O. The leader decides all, so there is little to keep."""

from p2p.protocol import messages as m
from p2p.protocol import pool_messages as pool
from p2p.protocol.actions import Action, Exit, Heed, Say, Send
from p2p.protocol.audit_messages import WantRows
from p2p.protocol.state import Routing, cleaned

IDLE_S = 1800  # with no leader for so long, a member gives its memory back


class PoolMember(Routing):
    def __init__(self, me: str, leader: str, patience_s: float) -> None:
        """`patience_s` is how long it waits for a leader that it has no link with."""
        super().__init__(me, leader)
        self._patience_s = patience_s
        self._alone_s: float | None = 0.0

    def linked(self) -> list[Action]:
        self._alone_s = None
        return []

    def unlinked(self, node: str, reason: str) -> list[Action]:
        """`reason` reads on from "it"."""
        plan = self.plan
        if node == self.leader:
            self.plan, self._alone_s = None, 0.0
            return [Say(f"the leader is gone: it {reason}. Waiting for it to come back.", True)]
        for number, stage in enumerate(plan.stages[1:] if plan else (), 1):
            assert plan is not None
            if stage.node == node and plan.stages[number - 1].node == self.me:
                return self._report(pool.Broken(plan.epoch, number, reason[:1000]))
        return []

    def worker_ended(self, hold: pool.Hold, abort: m.Abort) -> list[Action]:
        if self.plan and (self.me, hold) in m.holds(self.plan.stages):
            self.plan = None
        return self._report(pool.Failure(hold, abort.reason, abort.kind))

    def tick(self, seconds: float) -> list[Action]:
        if self._alone_s is None:
            return []
        before, self._alone_s = self._alone_s, self._alone_s + seconds
        if self._alone_s > self._patience_s:
            return self._end(f"the leader has not answered for {self._patience_s:g} s.")
        return [Heed(pool.Orders())] if before < IDLE_S <= self._alone_s else []

    def leave(self, farewell: m.Abort) -> list[Action]:
        return self._end(farewell.reason)

    def garbled(self, sender: str, problem: str) -> list[Action]:
        if sender == self.leader:
            return self._end(f"the leader sent {problem}")
        nodes = [stage.node for stage in self.plan.stages] if self.plan else []
        if self.plan is None or sender not in nodes:
            return []
        reason = f"sent {problem}"[:1000].removesuffix(".")
        return self._report(pool.Broken(self.plan.epoch, nodes.index(sender), reason))

    def receive(self, sender: str, message: m.Message) -> list[Action]:
        match message if sender == self.leader and not self.has_ended else None:
            case m.Plan() as plan:
                self.plan = plan
                return [Heed(plan)]
            case m.Abort():
                self.plan = None
                return []
            case pool.Catalog() | pool.Directory() | pool.Orders() | WantRows():
                return [Heed(message)]
            case pool.Dismissal(error):
                return self._end(error and cleaned(error))
            case m.Finish():
                return [Say("the leader has finished its work", False), *self._end(None)]
        return self.garbled(sender, f"a {type(message).__name__} message that is not its to send.")

    def _report(self, message: pool.Failure | pool.Broken) -> list[Action]:
        assert self.leader is not None
        if isinstance(message, pool.Broken):
            self.plan = None
        return [Send(self.leader, message)]

    def _end(self, failure: str | None) -> list[Action]:
        had_ended, self.has_ended, self.plan = self.has_ended, True, None
        return [] if had_ended else [Exit(failure)]
