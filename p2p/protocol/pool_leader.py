"""The life of a pool, as its leader sees it. No I/O: events come in, and actions go out.

Start-up, a loss, a departure and a better cut are one path:

1. The leader settles on a *target*: which member is to hold which layers.
2. Its `Orders` have those members fetch the weights, and load them if there is room. Whatever plan
   is running goes on meanwhile, and no worker ends.
3. Once all have obeyed, the target becomes the `Plan` of a new epoch, as on a ring of fixed ranks.
"""

import math
import re
from itertools import pairwise

from msgspec.structs import replace

from p2p.protocol import messages as m
from p2p.protocol import pool_messages as pool
from p2p.protocol.actions import SCHEDULER, Action, Exit, Say, Send
from p2p.protocol.messages import Abort, Stages, holds
from p2p.protocol.pool_targets import Placer, Situation, Targets
from p2p.protocol.standing import FAULTS_WITHIN_S, Member
from p2p.protocol.state import Routing, cleaned

RETURN_S = 20  # after a leader's restart, for the members of its last plan
_OUT_OF_MEMORY = re.compile("ran out of memory|has room for|lack of memory")


class PoolLeader(Routing):
    def __init__(
        self,
        me: str,
        placer: Placer,
        former: Stages = (),
        requests: int = 1,
        is_lasting: bool = True,
        patience_s: float = math.inf,
        first_epoch: int = 0,
    ) -> None:
        """The leader's own machine is a member too, with the id `me`.

        `former` is the last plan of an earlier run. If it `is_lasting`, members outlive its end.
        """
        super().__init__(me, me)
        self.members: dict[str, Member] = {}
        self.former = former  # the stages of the latest plan, void or not
        self.target: Stages | None = None
        self.is_ready = self.has_run = False
        self.why = self.lack = ""
        self.now_s = 0.0
        self._placer, self._is_lasting, self._patience_s = placer, is_lasting, patience_s
        self._targets = Targets(placer, requests, is_lasting)
        self._first_epoch = self._epoch = first_epoch
        self.calls: tuple[bytes, ...] = ()
        self.kept_tokens = 0  # for audits
        self._waited_s = 0.0

    @property
    def plans(self) -> int:
        return self._epoch - self._first_epoch

    # Events.

    def linked(self, node: str, name: str) -> list[Action]:
        member = self.members.setdefault(node, Member(name))
        member.name, member.is_linked, member.slowdowns = name, True, {}
        return [Say(f"{name} has joined", False)] * (node != self.me)

    def unlinked(self, node: str, reason: str) -> list[Action]:
        """`reason` reads on from "it"."""
        member = self.members.get(node)
        if member is None or not member.is_linked:
            return []
        meant_to = member.presence is not None and member.presence.is_leaving
        text = f"{member.name} has left." if meant_to else f"{member.name} is gone: it {reason}."
        if not meant_to:
            member.blame(self.now_s, text, is_a_link=True)
        return self._drop(node, text, is_warning=not meant_to)

    def remove(self, node: str, why: str = "") -> list[Action]:
        if node not in self.members or not self.members[node].is_linked:
            return []
        told = pool.Dismissal(f"the leader has removed this machine from the pool{why}.")
        said = f"{self.members[node].name} was removed{why}."
        return [Send(node, told), *self._drop(node, said, bool(why))]

    def tick(self, seconds: float) -> list[Action]:
        self.now_s += seconds
        self._waited_s = 0.0 if self.plan else self._waited_s + seconds
        if self._waited_s > self._patience_s:
            waited = f"the pool has had no plan for {self._patience_s:g} s. {self.lack}"
            return self.leave(Abort(waited.strip()))
        for node, member in list(self.members.items()):
            if not member.is_linked and self.now_s - max([0, *member.faults]) > FAULTS_WITHIN_S:
                del self.members[node]
        return self._review()

    def leave(self, farewell: Abort | m.Finish) -> list[Action]:
        if self.has_ended:
            return []
        self.has_ended, self.plan = True, None
        if isinstance(farewell, Abort):
            return [Send(SCHEDULER, replace(farewell, kind="final")), Exit(farewell.reason)]
        told = [] if self._is_lasting else self._to_all(farewell)
        return [*(each for each in told if each.to != self.me), Exit(None)]

    def garbled(self, sender: str, problem: str) -> list[Action]:
        if sender in (SCHEDULER, self.me):
            return self.leave(Abort(f"the leader sent itself {problem}"))
        return self._blame(sender, f"{self.members[sender].name} sent {problem}")

    def receive(self, sender: str, message: m.Message) -> list[Action]:
        if self.has_ended:
            return []
        if sender == SCHEDULER:
            return self._from_scheduler(message)
        member = self.members.get(sender)
        if member is None or not member.is_linked:
            return []
        match message:
            case pool.Presence():
                return self._hear(member, message) + self._review()
            case pool.Failure():
                return self._worker_ended(sender, message)
            case pool.Broken(epoch, stage, reason):
                if not (self.plan and self.plan.epoch == epoch and stage < len(self.plan.stages)):
                    return []
                other = self.plan.stages[stage].node
                text = f"{member.name} has lost {self.members[other].name}: it {cleaned(reason)}."
                return self._blame(other, text, is_a_link=True)
        return self.garbled(sender, f"a {type(message).__name__} message that is not its to send.")

    def _hear(self, member: Member, presence: pool.Presence) -> list[Action]:
        before, member.presence = member.presence or pool.Presence(""), presence
        news = (presence.problem, before.problem), (presence.complaint, before.complaint)
        return [Say(f"{member.name}: {cleaned(n)}", True) for n, old in news if n and n != old]

    def _worker_ended(self, node: str, failure: pool.Failure) -> list[Action]:
        member, hold = self.members[node], failure.hold
        reason = re.sub(r"^rank \d+", lambda _: member.name, cleaned(failure.reason))
        member.orders = pool.Orders(member.orders.number)  # so that they are given again
        if failure.kind != "left":
            if _OUT_OF_MEMORY.search(reason) and not (self.is_ready and self._plans(node, hold)):
                member.believed *= 0.85
            elif node == self.me and (failure.kind == "final" or not self.has_run):
                return self.leave(Abort(reason))  # a mistake in how the leader was started
            member.blame(self.now_s, reason)
        abort = Abort(reason, "left" if failure.kind == "left" else "failed")
        void = self._void(abort, node) if self._plans(node, hold) else []
        return [Say(reason, failure.kind != "left"), *void, *self._review()]

    def _from_scheduler(self, message: m.Message) -> list[Action]:
        plan = self.plan
        is_current = plan is not None and getattr(message, "epoch", None) == plan.epoch
        match message:
            case pool.Startup(calls, length):
                self.calls, self._placer.max_model_len = calls, length
            case m.Ready() if is_current:
                has_recovered, self.is_ready, self.has_run = self.has_run, True, True
                return [Say("the ring has formed again", False)] * has_recovered + self._review()
            case m.Refusal(_, reason) if plan and is_current:
                named = re.search(r"rank (\d+)", reason)
                node = plan.stages[int(named[1]) % len(plan.stages) if named else -1].node
                return self._blame(node, f"{self.members[node].name} does not fit: {reason}")
            case pool.Pace() if plan and is_current:
                return self._time(plan.stages, message)
            case m.Pardon():
                for stage in self.former:
                    self.members[stage.node].faults.clear()
            case m.Finish() | Abort():
                return self.leave(message)
        return []

    def _time(self, stages: Stages, pace: pool.Pace) -> list[Action]:
        self._targets.note(pace, self.now_s)
        if self._placer.fitted(self._present(), stages) is None:
            return []  # A member has taken back the device that it offered.
        said: list[Action] = []
        slowness = self._placer.slowness(self._present(), stages, pace)
        for stage, times in zip(stages, slowness, strict=True):
            if (member := self.members[stage.node]).time(stage.device, times):
                slower = f"{member.slowdowns[stage.device]:.0f} times as slow as it measured"
                said.append(Say(f"{member.name} is {slower}", True))
        return said

    # Losses.

    def _plans(self, node: str, hold: pool.Hold) -> bool:
        return self.plan is not None and (node, hold) in holds(self.plan.stages)

    def _blame(self, node: str, reason: str, is_a_link: bool = False) -> list[Action]:
        self.members[node].blame(self.now_s, reason, is_a_link)
        return [Say(reason, True), *self._void(Abort(reason, "left"), node), *self._review()]

    def _drop(self, node: str, reason: str, is_warning: bool) -> list[Action]:
        member = self.members[node]
        member.is_linked, member.presence = False, None
        member.orders = pool.Orders(member.orders.number)
        return [Say(reason, is_warning), *self._void(Abort(reason, "left"), node), *self._review()]

    def _void(self, abort: Abort, node: str | None) -> list[Action]:
        """End the plan, if it has a stage on that node or none is named."""
        nodes = [stage.node for stage in self.plan.stages] if self.plan else []
        if not nodes or node not in (None, *nodes):
            return []
        self.plan, self.is_ready = None, False
        abort = replace(abort, culprit=None if node is None else nodes.index(node))
        return [Send(SCHEDULER, abort), *self._to_all(Abort("", "left"))]

    # Plans.

    def _present(self) -> dict[str, Member]:
        return {node: each for node, each in self.members.items() if each.presence}

    def _review(self) -> list[Action]:
        if self.has_ended:
            return []
        actions = self._retarget() + self._instruct()
        target, members = self.target, self.members
        if target and target != (self.plan and self.plan.stages):
            involved = [members[stage.node] for stage in target]
            if all(e.presence and e.presence.obeyed == e.orders.number for e in involved):
                actions += self._adopt(target)
        for node, member in self._present().items():
            assert member.presence is not None
            is_needed = self.target and self.plan and node in dict(holds(self.plan.stages))
            if member.presence.is_leaving and not is_needed:
                goodbye = Send(node, pool.Dismissal(None))
                return [*actions, goodbye, *self.unlinked(node, "")]
        return actions

    def _adopt(self, stages: Stages) -> list[Action]:
        void = self._void(Abort(f"the layers are moving, {self.why}.", "stopped"), None)
        self._epoch += 1
        has_members = any(stage.node != self.me for stage in stages)
        self.plan = plan = m.Plan(self._epoch, stages, self.kept_tokens * has_members)
        self.former = stages
        return [*void, *self._instruct(), *self._to_all(plan), Send(SCHEDULER, plan)]

    def _retarget(self) -> list[Action]:
        now_s, before = self.now_s, (self.target, self.lack)
        usable = {node: each for node, each in self.members.items() if each.is_usable(now_s)}
        plan = self.former, self.target, self.plan is not None, self.is_ready
        now = Situation(now_s, self.members, usable, *plan, not self._is_awaiting_former())
        self.target, why = self._targets.choose(now)
        linked = [each.presence for each in self.members.values() if each.is_linked]
        if self.target or self.plan:
            self.lack = ""
        elif self._is_awaiting_former():
            self.lack = "Waiting for the members that held the layers before."
        elif self.has_run or all(each and each.machines is not None for each in linked):
            self.lack = self._placer.lack(usable)
        if self.target and self.target != before[0] and (why or not self.why):
            self.why = why or "as before"
            places = (f"{self.members[node].name} {hold}" for node, hold in holds(self.target))
            return [Say(f"planning {', '.join(places)}: {self.why}", False)]
        return [Say(self.lack, self.has_run)] if self.lack not in ("", before[1]) else []

    def _is_awaiting_former(self) -> bool:
        return bool(self.former) and not self.plans and self.now_s < RETURN_S

    def _instruct(self) -> list[Action]:
        actions: list[Action] = []
        for node, member in self._present().items():
            orders = self._orders_for(node, member)
            if orders != member.orders:
                member.orders = replace(orders, number=orders.number + 1)
                actions.append(Send(node, member.orders))
        return actions

    def _orders_for(self, node: str, member: Member) -> pool.Orders:
        assert member.presence is not None
        plan, target = self.plan.stages if self.plan else (), self.target or ()
        planned, former, fetch = (
            [hold for holder, hold in holds(stages) if holder == node]
            for stages in (plan, self.former, target)
        )
        # A void plan's workers stay, should it hold again. But none is started for it.
        stays = member.orders.run if member.orders.role else member.presence.running
        run = planned or [hold for hold in former if hold in stays]
        loading = [
            hold for hold in fetch if hold not in run and self._targets.can_load(member, hold, run)
        ]
        run = sorted(run + loading, key=lambda hold: (hold.start, hold.stop))
        is_spare = self.is_ready and not (planned or fetch) and member.is_usable(self.now_s)
        following = (
            after.node
            for stages in (plan, target)
            for before, after in pairwise(stages)
            if before.node == node != after.node
        )
        role = ["holds " + " and ".join(map(str, planned))] * bool(planned)
        if coming := [hold for hold in fetch if hold not in planned]:
            role.append("is to hold " + " and ".join(map(str, coming)))
        return pool.Orders(
            member.orders.number,
            fetch=tuple(fetch),
            run=tuple(run),
            calls=self.calls if coming else (),
            stock=self._placer.stock(plan) if is_spare else (),
            next_nodes=tuple(sorted(set(following))),
            role=", and ".join(role) or ("is a spare" if plan or target else "waits for a plan"),
        )

    def _to_all(self, message: m.Message) -> list[Send]:
        return [Send(node, message) for node, each in self.members.items() if each.is_linked]
