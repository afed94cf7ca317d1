"""Which requests a leader checks, and what follows from each verdict. No I/O.

1. A request ends, and is picked in secret. What each stage was sent for it is gathered.
2. The auditor computes the stages again, in order. Only the first that differs has failed: what it
   sent could make an honest stage after it differ too.
3. That member is a suspect, and other requests are checked. If it fails again it is removed.

Rows that no one has, such as those of a cached prefix, could have been spoilt by any member before
the one that differs. Such a failure is *unclear*, and only makes it a suspect.
"""

import itertools
import random
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from p2p.protocol import evidence
from p2p.protocol.actions import SCHEDULER, Action, Expel, Judge, Say, Send
from p2p.protocol.audit_messages import Case, Rows, Run, Settled, Trace, Uncached, Verdict
from p2p.protocol.collecting import Collection, runs_of
from p2p.protocol.messages import Plan
from p2p.protocol.state import cleaned
from p2p.protocol.status import AuditCounts

SECOND_CHECKS = 48
MAX_HELD_BYTES = 256 * 2**20  # of rows that wait for the auditor, and of one request's
# That wait for the auditor. One that is behind would otherwise take ever longer over each batch.
MAX_HELD_TOKENS = 2048
SETTLE_S, SETTLE_SHARE = 120, 0.05  # after the last request: so long, or so much of the run
MAX_NAMED = 10_000  # requests
RETRY_S = 300
_MAX_TRACE_BYTES = 32 * 2**20
_MAX_DROPS = 3  # of its link as it was handing over, from which on each counts as failing
_NAMES_A_LINE = 50


@dataclass(eq=False)
class _Request:
    serial: int
    plan: Plan
    trace: Trace
    is_picked: bool
    is_taken: bool = False
    start: int = 0  # the first position that is checked, and the one after the last
    stop: int = 0


@dataclass
class _Suspicion:
    serial: int  # of the request that raised it
    owed: int  # checks that it must pass
    has_failed: bool = False
    passed: int = 0


class Audits:
    def __init__(
        self, rate: float, row_bytes: int, has_experts: bool, name_of: Callable[[str], str]
    ) -> None:
        self.counts: defaultdict[str, AuditCounts] = defaultdict(AuditCounts)
        self.problem = ""  # why the auditor cannot run
        self.expelled = 0
        self.chance: random.Random = random.SystemRandom()
        self._rate, self._row_bytes, self._name_of = rate, row_bytes, name_of
        self._has_experts = has_experts
        self._plans: dict[int, Plan] = {}  # the latest, by epoch
        self._clock = 0  # tokens so far, as members count them
        self._sent_at: dict[int, int] = {}  # by step, for those that members still keep
        self._steps: deque[int] = deque()
        self._ended: deque[_Request] = deque()
        self._trace_bytes = 0
        self._names: deque[tuple[int, str, range]] = deque(maxlen=MAX_NAMED)  # with their epochs
        self._serials, self._numbers = itertools.count(1), itertools.count()
        self._picked: deque[_Request] = deque()
        self._collecting: tuple[_Request, Collection] | None = None
        self._waiting: list[tuple[_Request, Case]] = []
        self._judging: list[_Request] = []
        self._rest_s = 0.0  # of the auditor
        self._suspects: dict[str, _Suspicion] = {}
        self._last_good: dict[str, int] = {}
        self._drops: defaultdict[str, int] = defaultdict(int)
        self._checked: set[int] = set()  # epochs with all their records, and no removed member
        self._removed: set[str] = set()
        self._is_uncached = False
        self._run_s = 0.0
        self._ends_at: float | None = None  # once the scheduler waits

    def is_suspect(self, node: str) -> bool:
        return node in self._suspects

    # Events.

    def planned(self, plan: Plan) -> None:
        self._plans = dict([*self._plans.items(), (plan.epoch, plan)][-256:])
        self._checked = self._checked & self._plans.keys() | {plan.epoch}
        self._removed -= _members(plan)  # Its user has let it back in.

    def sent(self, step: int, tokens: int, kept_tokens: int) -> None:
        self._sent_at[step] = self._clock
        self._steps.append(step)
        self._clock += tokens
        while self._steps and self._clock - self._sent_at[self._steps[0]] > kept_tokens:
            del self._sent_at[self._steps.popleft()]

    def ended(self, trace: Trace) -> list[Action]:
        serial, name = next(self._serials), cleaned(trace.name)[:100]
        epochs = range(trace.first_epoch, trace.epoch + 1)
        self._names.append((serial, name, epochs))
        said: list[Action] = [
            Say(f"request {name} was under way when {self._name_of(node)} was removed.", True)
            for node in self._removed
            if self._touched(node, epochs)
        ]
        if (plan := self._plans.get(trace.epoch)) and plan.kept_tokens:
            request = _Request(serial, plan, trace, self.chance.random() < self._rate)
            self._ended.append(request)
            self._picked += [request] * request.is_picked
            self._trace_bytes += _size(trace)
            while len(self._ended) > MAX_NAMED or self._trace_bytes > _MAX_TRACE_BYTES:
                self._trace_bytes -= _size((oldest := self._ended.popleft()).trace)
                if self._picked and self._picked[0] is oldest:
                    self._picked.popleft()
        return said + self._advance(looks_back=False)

    def handed(self, sender: str, rows: Rows) -> list[Action]:
        if self._collecting is None:
            return []
        request, collection = self._collecting
        if (asks := collection.take(sender, rows)) is None:
            return self._withheld([sender])
        if collection.owing:
            return list(asks)
        case, self._collecting = collection.case(request.trace, request.start), None
        del case.tokens[request.stop :]
        self._waiting.append((request, case))
        return self._advance()

    def unlinked(self, node: str) -> list[Action]:
        """A member that has started again has no records."""
        self._checked -= {at for at, plan in self._plans.items() if node in evidence.keepers(plan)}
        if self._collecting and node in self._collecting[1].owing:
            self._drops[node] += 1
            if self._drops[node] >= _MAX_DROPS:
                return self._withheld([node])
            self._collecting = None
        return self._advance()

    def judged(self, verdicts: list[Verdict], rest_s: float = 0) -> list[Action]:
        self._rest_s = rest_s
        requests, self._judging, self.problem = self._judging, [], ""
        actions: list[Action] = []
        for request, verdict in zip(requests, verdicts, strict=True):
            stages = request.plan.stages[: len(verdict.errors)]
            culprit = stages[-1].node if verdict.fault else None
            for node in _members(request.plan) & {stage.node for stage in stages} - {culprit}:
                actions += self._passed(node, request)
            for stage, error in zip(stages, verdict.errors, strict=True):
                self.counts[stage.node].error = round(min(error, 1e6), 2)
            if culprit is not None:
                actions += self._failed(
                    culprit, request, verdict.fault, self._is_clear(request, culprit)
                )
        return actions + self._advance()

    def could_not_judge(self, reason: str) -> list[Action]:
        is_new, self.problem = reason != self.problem, reason
        self._judging, self._rest_s = [], RETRY_S
        return [Say(f"there are no audits: {reason}", True)] * is_new

    def settle(self) -> list[Action]:
        wait_s = max(SETTLE_S, SETTLE_SHARE * self._run_s)
        self._ends_at = self._run_s + wait_s
        actions = self._advance()
        waiting = Say(f"waiting up to {wait_s:.0f} s for audits. The answers are saved", False)
        return [waiting] * (self._ends_at is not None) + actions

    def tick(self, seconds: float) -> list[Action]:
        self._rest_s -= seconds
        self._run_s += seconds * bool(self._clock)
        if self._collecting and (late := self._collecting[1].tick(seconds)):
            return self._withheld(late)
        return self._advance()

    # Verdicts.

    def _is_clear(self, request: _Request, node: str) -> bool:
        return request.start == 0 or self._exposed(request.plan) == node

    def _exposed(self, plan: Plan) -> str | None:
        """The member whose prefixes no other member has touched, and no near-tie has swayed."""
        nodes = [node for node, _ in itertools.groupby(stage.node for stage in plan.stages)]
        is_first_alone = len(nodes) > 1 and nodes.count(nodes[1]) == 1
        return nodes[1] if is_first_alone and not self._has_experts else None

    def _withheld(self, nodes: list[str]) -> list[Action]:
        assert self._collecting is not None
        (request, collection), self._collecting = self._collecting, None
        actions: list[Action] = []
        if collection.first_step in self._sent_at:
            for node in _members(request.plan).intersection(nodes):
                actions += self._failed(node, request, "it did not hand over its records", True)
        return actions + self._advance()

    def _passed(self, node: str, request: _Request) -> list[Action]:
        self.counts[node].passed += 1
        if (suspicion := self._suspects.get(node)) is None:
            self._last_good[node] = max(request.serial, self._last_good.get(node, 0))
            return []
        suspicion.passed += self._is_clear(request, node)
        if suspicion.passed < suspicion.owed:
            return []
        del self._suspects[node]
        return [Say(f"{self._name_of(node)} has passed {suspicion.owed} further audits", False)]

    def _failed(self, node: str, request: _Request, fault: str, is_clear: bool) -> list[Action]:
        if node in self._removed:
            return []
        counts, name = self.counts[node], self._name_of(node)
        what = f"an audit of request {cleaned(request.trace.name)[:100]}: {fault}."
        # One that misbehaves only where it cannot be told from its neighbours gets ever less room.
        owed = SECOND_CHECKS << min(counts.failed + counts.unclear, 10)
        suspicion = self._suspects.setdefault(node, _Suspicion(request.serial, owed))
        if not is_clear:
            counts.unclear += suspicion.serial == request.serial
            text = f"{name} differs in {what} Its prefix may be why: checking requests with none."
            return [Say(text, True)] * (suspicion.serial == request.serial)
        counts.failed += 1
        if not suspicion.has_failed:
            suspicion.has_failed, suspicion.passed = True, 0
            return [Say(f"{name} failed {what} Checking it again.", True)]
        del self._suspects[node]
        self._removed.add(node)
        self._checked -= {at for at, plan in self._plans.items() if node in _members(plan)}
        self.expelled += 1
        return [Say(f"{name} failed {what}", True), Expel(node), *self._name_requests(node)]

    def _name_requests(self, node: str) -> list[Action]:
        since = self._last_good.get(node, 0)
        names = [n for at, n, epochs in self._names if at > since and self._touched(node, epochs)]
        more = f", of the last {MAX_NAMED:,} that ended" * (self._names[0][0] > since + 1)
        head = f"{self._name_of(node)} touched these requests since its last good audit{more}"
        return [
            Say(f"{head}: {' '.join(names[at : at + _NAMES_A_LINE])}", True)
            for at in range(0, len(names), _NAMES_A_LINE)
        ]

    def _touched(self, node: str, epochs: range) -> bool:
        return any(node in _members(self._plans[at]) for at in epochs if at in self._plans)

    # What to do next.

    def _advance(self, looks_back: bool = True) -> list[Action]:
        actions: list[Action] = []
        held = sum(request.stop * self._token_bytes(request) for request, _ in self._waiting)
        tokens = sum(request.stop for request, _ in self._waiting)
        if self._collecting is None and held < MAX_HELD_BYTES and tokens < MAX_HELD_TOKENS:
            actions += self._collect(self._second_checks() if looks_back else [])
        is_awaited = (self._suspects or self._ends_at) and not self.problem
        is_free = not self._judging and (self._rest_s <= 0 or is_awaited)
        if self._waiting and is_free and not self._collecting:
            plan = self._waiting[0][0].plan
            batch = [each for each in self._waiting if each[0].plan is plan]
            self._waiting = [each for each in self._waiting if each[0].plan is not plan]
            self._judging = [request for request, _ in batch]
            actions.append(Judge(plan, [case for _, case in batch], bool(self._failing())))
        latest = next(reversed(self._plans.values()), None)
        doubted = latest and self._suspects.keys() & _members(latest) - {self._exposed(latest)}
        if bool(doubted) != self._is_uncached:
            self._is_uncached = bool(doubted)
            actions.append(Send(SCHEDULER, Uncached(self._is_uncached)))
        return actions + self._settled()

    def _failing(self) -> list[str]:
        return [node for node, suspicion in self._suspects.items() if suspicion.has_failed]

    def _settled(self) -> list[Action]:
        if self._ends_at is None:
            return []
        left = len(self._picked) + bool(self._collecting) + len(self._waiting) + len(self._judging)
        if left and not self.problem and self._run_s < self._ends_at:
            return []
        self._ends_at = None
        said: list[Action] = [Say(f"audits left undone: {left}.", True)] * bool(left)
        said += (line for node in self._failing() for line in self._name_requests(node))
        failed = sorted(map(self._name_of, {*self._removed, *self._failing()}))
        return [*said, Send(SCHEDULER, Settled(failed))]

    def _second_checks(self) -> list[tuple[_Request, str]]:
        """First those from before the suspect could know. Few at first, for a quick verdict."""
        under_way = sum(not r.is_picked for r in [*self._judging, *(r for r, _ in self._waiting)])
        return [
            (request, node)
            for node, suspicion in self._suspects.items()
            if under_way < min(2 + 3 * suspicion.passed, suspicion.owed - suspicion.passed)
            for request in sorted(
                (each for each in self._ended if not each.is_taken and node in _members(each.plan)),
                key=lambda each: (
                    each.serial > suspicion.serial,
                    abs(each.serial - suspicion.serial),
                ),
            )
        ]

    def _collect(self, second_checks: list[tuple[_Request, str]]) -> list[Send]:
        picked = ((self._picked.popleft(), None) for _ in range(len(self._picked)))
        for request, suspect in itertools.chain(second_checks, picked):
            if request.is_taken or request.plan.epoch not in self._checked:
                request.is_taken = True
                continue
            request.is_taken, runs = True, self._runs(request)
            if runs and (suspect is None or request.is_picked or self._is_clear(request, suspect)):
                collection = Collection(request.plan, runs, self._row_bytes, self._numbers)
                self._collecting = request, collection
                return collection.begin()
        return []

    def _runs(self, request: _Request) -> list[Run]:
        def is_kept(step: int) -> bool:
            """With time to spare for handing it over."""
            at = self._sent_at.get(step)
            return at is not None and self._clock - at <= 0.75 * request.plan.kept_tokens

        max_rows = MAX_HELD_BYTES // self._token_bytes(request)
        request.start, runs = runs_of(request.trace, is_kept, max_rows)
        request.stop = request.start + sum(run.rows for run in runs)
        return runs

    def _token_bytes(self, request: _Request) -> int:
        return self._row_bytes * (len(request.plan.stages) - 1)


def _members(plan: Plan) -> set[str]:
    return {stage.node for stage in plan.stages} - {plan.stages[0].node}


def _size(trace: Trace) -> int:
    return len(trace.tokens) + len(trace.runs) + len(trace.name)
