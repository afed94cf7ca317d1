"""Audits in memory, with real signatures and records, and a made-up auditor."""

import itertools
import random
import statistics
from array import array

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from p2p.errors import P2PError
from p2p.node.pool.records import Records
from p2p.protocol import evidence, messages
from p2p.protocol.actions import Expel, Judge, Say, Send
from p2p.protocol.audit_messages import Rows, Run, Settled, Trace, Uncached, Verdict, WantRows
from p2p.protocol.audits import MAX_HELD_TOKENS, RETRY_S, SECOND_CHECKS, SETTLE_S, Audits
from p2p.protocol.collecting import PATIENCE_S, runs_of
from p2p.protocol.messages import Array, Plan, ProtocolError, RunningRequests, Stage, Step

KEYS = {name: name.encode().ljust(32) for name in ("lead", "ann", "bob")}
IDS = {
    name: Ed25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw().hex()
    for name, key in KEYS.items()
}
NAMES = {id_: name for name, id_ in IDS.items()}
ORDER = ("lead", "ann", "bob", "lead")
ROWS, ROW_BYTES = 20, 8


def plan_of(epoch=1, kept_tokens=4000):
    return Plan(epoch, tuple(Stage(IDS[name], 1) for name in ORDER), kept_tokens)


def step_of(number, data):
    rows = len(data) // ROW_BYTES
    running = RunningRequests([], [], [], [])
    activations = {"h": Array("float32", (rows, 2), memoryview(data))}
    return Step(number, [], running, {"r": rows}, [], [], None, None, None, activations, [])


def trace_of(name, runs, tokens, epoch=1):
    numbers = array("Q", itertools.chain(*runs))
    return Trace(name, epoch, epoch, None, 1, bytes(4 * tokens), numbers.tobytes())


class Pool:
    """An honest stage passes on the bytes that it was sent, and a cheat others."""

    def __init__(self, folder, rate=1.0, seed=0, has_experts=False, **plan):
        self.audits = Audits(rate, ROW_BYTES, has_experts, NAMES.get)
        self.audits.chance = random.Random(seed)
        self.plan, self.numbers = plan_of(**plan), itertools.count(1)
        self.audits.planned(self.plan)
        self.notaries = {name: evidence.Notary(key) for name, key in KEYS.items()}
        self.records = {name: Records(folder) for name in KEYS}
        self.said, self.expelled, self.is_uncached = [], [], False
        self.answer = lambda name, rows: rows  # None for silence
        self.frames = set()  # those whom the auditor finds off where it lacks rows
        self.unjudged = None  # a list, for an auditor that takes its time
        self.failed = None  # as the scheduler hears at its end

    def request(self, name="r", cheat=None, cached=0, ends=True):
        step = step_of(number := next(self.numbers), bytes(ROWS * ROW_BYTES))
        self.audits.sent(number, evidence.weight(step), self.plan.kept_tokens)
        for stage, (sender, receiver) in enumerate(itertools.pairwise(ORDER), 1):
            if sender == cheat:
                step.activations = step_of(0, b"x" * ROWS * ROW_BYTES).activations
            receipt = self.notaries[sender].sign(self.plan, stage, step)
            step = messages.decode(b"".join(messages.encode(step)))
            if sender != "lead":
                receipt = self.notaries[receiver].check(self.plan, stage, step)
            keeper = NAMES[evidence.keeper(self.plan, stage)]
            self.records[keeper].keep(self.plan, stage, step, receipt)
        trace = trace_of(name, [(number, 0, ROWS, cached)], cached + ROWS + 1, self.plan.epoch)
        if ends:
            self.do(self.audits.ended(trace))
            self.tick()
        return trace

    def tick(self, seconds=0.5):
        self.do(self.audits.tick(seconds))

    def do(self, actions):
        while actions:
            match actions.pop(0):
                case Send(to, WantRows() as want):
                    if rows := self.answer(NAMES[to], self.records[NAMES[to]].rows(want)):
                        rows = messages.decode(b"".join(messages.encode(rows)))
                        actions += self.audits.handed(to, rows)
                case Send(_, Uncached(is_on)):
                    self.is_uncached = is_on
                case Send(_, Settled(failed)):
                    self.failed = failed
                case Judge() as order if self.unjudged is not None:
                    self.unjudged.append(order)
                case Judge(_, cases):
                    actions += self.audits.judged(list(map(self.judge, cases)))
                case Expel(node):
                    self.expelled.append(NAMES[node])
                case Say(text, _):
                    self.said.append(text)

    def finish_batch(self):
        order = self.unjudged.pop()
        self.do(self.audits.judged(list(map(self.judge, order.cases))))
        return order

    def judge(self, case):
        for stage, (came, left) in enumerate(itertools.pairwise(case.links), 1):
            if came != left or (case.start and ORDER[stage] in self.frames):
                return Verdict([1.0] * stage + [9.0], "off")
        return Verdict([1.0] * len(case.links))

    def counts(self, name):
        return msgspec.structs.astuple(self.audits.counts[IDS[name]])[:3]


@pytest.fixture
def pool(tmp_path):
    return Pool(tmp_path)


@pytest.mark.parametrize(("cheat", "honest", "passed"), [("ann", "bob", 2), ("bob", "ann", 4)])
def test_a_cheat_goes_at_its_second_failure_and_the_log_names_its_requests(
    pool, cheat, honest, passed
):
    pool.request("good")
    pool.request("first", cheat)
    assert (pool.counts(cheat), pool.expelled) == ((1, 1, 0), [])
    pool.request("between")
    running = pool.request("running", ends=False)
    pool.request("second", cheat)
    assert pool.expelled == [cheat]
    assert pool.counts(honest) == (passed, 0, 0)
    assert pool.said[-1].endswith("last good audit: first between second")
    pool.do(pool.audits.ended(running))
    assert pool.said[-1] == f"request running was under way when {cheat} was removed."


def test_a_member_that_fails_once_and_then_passes_is_cleared(pool):
    pool.request(cheat="bob")
    for _ in range(SECOND_CHECKS):
        assert pool.audits.is_suspect(IDS["bob"])
        pool.request()
    assert not (pool.audits.is_suspect(IDS["bob"]) or pool.is_uncached)
    pool.request(cheat="bob")
    assert pool.expelled == []


def test_a_cheat_that_mends_its_ways_once_it_is_asked_is_caught_by_earlier_requests(tmp_path):
    pool = Pool(tmp_path, rate=0.05)
    while not pool.said:
        pool.request(cheat="ann")
    assert pool.expelled == ["ann"]


def test_a_cheat_on_a_tenth_of_the_requests_lasts_as_long_as_sampling_predicts(tmp_path):
    lasted = []
    for seed in range(60):
        pool, chance = Pool(tmp_path, 0.5, seed), random.Random(-seed - 1)
        for count in itertools.count(1):
            pool.request(cheat="bob" if chance.random() < 0.1 else None)
            if pool.said:
                lasted.append(count)
                break
    assert statistics.mean(lasted) == pytest.approx(1 / (0.1 * 0.5), rel=0.3)


def forged(rows):
    rows.excerpts[0].data = [b"y" * ROWS * ROW_BYTES]
    return rows


@pytest.mark.parametrize("lie", [forged, lambda rows: Rows(rows.number, []), lambda _: None])
def test_a_member_that_forges_or_withholds_its_records_fails_and_no_other_does(pool, lie):
    pool.answer = lambda name, rows: lie(rows) if name == "bob" else rows
    for _ in range(2):
        pool.request()
        pool.tick(PATIENCE_S)
    assert (pool.expelled, pool.counts("ann")) == (["bob"], (0, 0, 0))
    assert "did not hand over" in pool.said[0]


def test_a_member_that_hangs_up_when_it_is_asked_for_what_it_spoilt_fails(pool):
    for epoch, failed in zip((2, 3, 4), (0, 0, 1), strict=True):
        pool.answer = lambda name, rows: rows
        pool.request()
        pool.answer = lambda name, rows: None if name == "bob" else rows
        pool.request(cheat="bob")
        pool.do(pool.audits.unlinked(IDS["bob"]))
        assert pool.counts("bob") == (epoch - 1, failed, 0)
        pool.plan = plan_of(epoch)
        pool.audits.planned(pool.plan)


def test_a_member_that_has_started_again_is_not_asked_for_what_it_had(pool):
    trace = pool.request(ends=False)
    pool.do(pool.audits.unlinked(IDS["bob"]))
    pool.records["bob"] = Records(None)
    pool.do(pool.audits.ended(trace))
    assert pool.said == []


def test_a_cheat_that_has_left_is_still_caught_by_what_others_keep(pool):
    traces = [pool.request(cheat="ann", ends=False) for _ in range(2)]
    pool.do(pool.audits.unlinked(IDS["ann"]))
    for trace in traces:
        pool.do(pool.audits.ended(trace))
    assert pool.expelled == ["ann"]


def test_an_auditor_that_is_behind_takes_short_batches_and_hurries_after_a_failure(pool):
    pool.unjudged = []
    for number in range(1000):
        pool.request(cheat="bob" if number > 900 else None)
    orders = []
    while not pool.expelled:
        orders.append(pool.finish_batch())
    assert len(orders) <= 4
    assert max(len(order.cases) for order in orders) == MAX_HELD_TOKENS // ROWS + 1
    assert not any(order.is_urgent for order in orders[:-1])


@pytest.mark.parametrize(("cheats", "failed"), [(0, []), (1, ["bob"]), (2, ["bob"])])
def test_a_run_waits_for_its_audits_and_hears_who_failed(pool, cheats, failed):
    pool.unjudged = []
    for number in range(3):
        pool.request(f"r{number}", "bob" if number < cheats else None)
    pool.do(pool.audits.settle())
    assert pool.finish_batch().is_urgent is False
    assert pool.failed is None
    assert pool.finish_batch().is_urgent == bool(cheats)
    assert pool.failed == failed
    assert pool.said[-1].endswith("last good audit: r0 r1 r2") == bool(cheats)


def test_a_run_waits_only_so_long_and_not_at_all_for_nothing(pool):
    pool.do(pool.audits.settle())
    assert (pool.failed, pool.said) == ([], [])
    pool.failed, pool.unjudged = None, []
    pool.request()
    pool.do(pool.audits.settle())
    pool.tick(SETTLE_S - 1)
    assert pool.failed is None
    pool.tick(1)
    assert (pool.failed, pool.said[-1]) == ([], "audits left undone: 1.")


def test_spoiling_a_cached_prefix_does_not_get_the_next_member_removed(pool):
    pool.frames = {"bob"}
    for _ in range(5):
        pool.request(cached=16)
    assert (pool.counts("bob"), pool.expelled, pool.is_uncached) == ((0, 0, 1), [], True)
    for _ in range(SECOND_CHECKS):
        pool.request()
    assert not pool.is_uncached


def test_a_cheat_cannot_hide_behind_cached_prefixes(tmp_path):
    for cheat, has_experts, requests in (("ann", False, 2), ("ann", True, 3), ("bob", False, 3)):
        pool = Pool(tmp_path, has_experts=has_experts)
        for _ in range(requests):
            assert not pool.expelled
            pool.request(cheat=cheat, cached=0 if pool.is_uncached else 16)
        assert pool.expelled == [cheat]


@pytest.mark.parametrize("later", range(12))
def test_records_are_bounded_and_no_one_is_asked_for_those_that_have_gone(tmp_path, later):
    pool = Pool(tmp_path, kept_tokens=4 * ROWS)
    for _ in range(3):
        pool.request(ends=False)
    trace = pool.request(ends=False)
    for _ in range(later):
        pool.request(ends=False)
    pool.do(pool.audits.ended(trace))
    assert pool.counts("bob") == (later < 3, 0, 0)
    asked = (WantRows(0, 1, 2, [Run(n, 0, 1)]) for n in range(1, 5 + later))
    assert 4 <= sum(bool(pool.records["bob"].rows(want).excerpts) for want in asked) <= 8


def test_an_auditor_that_cannot_run_blames_no_one_and_is_tried_again(pool):
    pool.do(pool.audits.could_not_judge("no room."))
    pool.request()
    assert (pool.said, pool.counts("ann")) == (["there are no audits: no room."], (0, 0, 0))
    pool.tick(RETRY_S)
    assert (pool.audits.problem, pool.counts("ann")) == ("", (1, 0, 0))


def test_a_full_disk_is_named(pool, tmp_path):
    (tmp_path / "file").touch()
    pool.records["bob"] = Records(tmp_path / "file/cache")
    with pytest.raises(P2PError, match=r"cannot keep records .*file/cache.*CACHE_DIR"):
        pool.request()


@pytest.mark.parametrize("change", ["schedule", "rows", "left out", "repeated", "shape"])
def test_a_step_that_a_member_has_meddled_with_is_refused_at_once(change):
    plan, (lead, ann, bob) = plan_of(), map(evidence.Notary, KEYS.values())
    first, second = (step_of(number, bytes(ROW_BYTES)) for number in (1, 2))
    for step in (first, second):
        lead.sign(plan, 1, step)
    if change == "schedule":
        second.finished = ["another"]
    for step in (first, second):
        ann.sign(plan, 2, step)
    if change in ("rows", "shape"):
        second.activations = step_of(0, b"x" * ROW_BYTES * (1 + (change == "shape"))).activations
    if change != "left out":
        bob.check(plan, 2, first)
    with pytest.raises(ProtocolError):
        bob.check(plan, 2, first if change == "repeated" else second)


def test_the_leader_refuses_another_schedule_than_its_own():
    lead, step = evidence.Notary(KEYS["lead"]), step_of(1, bytes(ROW_BYTES))
    lead.sign(plan_of(), 1, step)
    step.finished = ["another"]
    with pytest.raises(ProtocolError, match="not the one that the leader scheduled"):
        lead.check(plan_of(), 3, step)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 5)), max_size=12), st.integers(1, 40))
def test_the_rows_that_are_checked_are_those_that_one_kv_cache_was_left_with(steps, max_rows):
    cache, runs = [], []
    for number, (back, rows) in enumerate([(0, 3), *steps]):
        position = max(len(cache) - back, 0)
        runs.append((number, 7, rows, position))
        cache[position:] = [(number, 7 + row) for row in range(rows)]
    start, kept = runs_of(trace_of("", runs, len(cache) + 1), lambda _: True, max_rows)
    assert [(step, row + n) for step, row, rows in kept for n in range(rows)] == cache[-max_rows:]
    assert start == max(len(cache) - max_rows, 0)
