"""Gathers one request's rows from the nodes that keep them. No I/O."""

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from p2p.protocol import evidence
from p2p.protocol.actions import Send
from p2p.protocol.audit_messages import MAX_WANTED_RUNS, Case, Form, Rows, Run, Trace, WantRows
from p2p.protocol.messages import Plan

PATIENCE_S = 120
SLOWEST_BYTES_PER_S = 10_000
_BYTES_AT_ONCE = 2**18  # They share a link with steps.


def runs_of(trace: Trace, is_kept: Callable[[int], bool], max_rows: int) -> tuple[int, list[Run]]:
    """The rows that made the request's KV cache as it ended, and the position of the first.

    A step writes over what it finds, such as a rejected draft, and voids all that came after that.
    """
    numbers, last = array("Q", trace.runs), len(array("I", trace.tokens)) - 1
    chain: list[tuple[int, Run]] = []
    end = numbers[3] if numbers else 0
    for step, row, rows, position in zip(*[iter(numbers)] * 4, strict=True):
        if position <= end and position < last:
            while chain and chain[-1][0] >= position:
                chain.pop()
            if chain:
                chain[-1] = chain[-1][0], chain[-1][1]._replace(rows=position - chain[-1][0])
            end = min(position + rows, last)
            chain.append((position, Run(step, row, end - position)))
    start, kept = end, []
    for _, (step, row, rows) in reversed(chain):
        if not (taken := min(rows, max_rows - (end - start))) or not is_kept(step):
            break
        start -= taken
        kept.append(Run(step, row + rows - taken, taken))
    return start, kept[::-1]


@dataclass
class _Link:
    stage: int
    wants: deque[list[Run]]
    number: int = 0  # of the question that is open
    patience_s: float = PATIENCE_S
    forms: set[tuple[Form, ...]] = field(default_factory=set)
    data: list[list[bytes]] = field(default_factory=list)


class Collection:
    """Each stage has one question open at a time."""

    def __init__(self, plan: Plan, runs: list[Run], row_bytes: int, numbers: Iterator[int]) -> None:
        self.first_step, self._plan, self._numbers = runs[0].step, plan, numbers
        wants = list(_portions(runs, max(_BYTES_AT_ONCE // row_bytes, 1)))
        self._links = [_Link(stage, deque(wants)) for stage in range(1, len(plan.stages))]

    @property
    def owing(self) -> set[str]:
        return {self._holder(link) for link in self._links if link.wants}

    def begin(self) -> list[Send]:
        return list(map(self._ask, self._links))

    def take(self, sender: str, answer: Rows) -> list[Send] | None:
        """None if the sender has not given what it was sent."""
        for link in self._links:
            if link.wants and (self._holder(link), link.number) == (sender, answer.number):
                break
        else:
            return []  # to a question of an audit that was given up
        runs = link.wants.popleft()
        if len(runs) != len(answer.excerpts):
            return None
        for run, excerpt in zip(runs, answer.excerpts, strict=True):
            if not evidence.is_genuine(self._plan, link.stage, run, excerpt):
                return None
            link.forms.add(excerpt.receipt.forms)
            link.data.append(excerpt.data)
            earned_s = sum(map(len, excerpt.data + excerpt.receipt.digests)) / SLOWEST_BYTES_PER_S
            link.patience_s = min(link.patience_s + earned_s + 1 / len(runs), PATIENCE_S)
        return [self._ask(link)] if link.wants else []

    def tick(self, seconds: float) -> list[str]:
        """Those that have taken too long."""
        for link in self._links:
            link.patience_s -= seconds * bool(link.wants)
        return [self._holder(link) for link in self._links if link.patience_s < 0]

    def case(self, trace: Trace, start: int) -> Case:
        links = [
            list(zip(*link.forms, map(b"".join, zip(*link.data, strict=True)), strict=True))
            if len(link.forms) == 1
            else []
            for link in self._links
        ]
        tokens = array("I", trace.tokens).tolist()
        return Case(tokens, trace.prompt_len, trace.adapter, start, links)

    def _holder(self, link: _Link) -> str:
        return evidence.keeper(self._plan, link.stage)

    def _ask(self, link: _Link) -> Send:
        link.number = next(self._numbers) % 2**31
        want = WantRows(link.number, self._plan.epoch, link.stage, link.wants[0])
        return Send(self._holder(link), want)


def _portions(runs: list[Run], max_rows: int) -> Iterator[list[Run]]:
    portion: list[Run] = []
    room = max_rows
    for step, first, rows in runs:
        for row, stop in itertools.pairwise([*range(first, first + rows, max_rows), first + rows]):
            if stop - row > room or len(portion) == MAX_WANTED_RUNS:
                yield portion
                portion, room = [], max_rows
            portion.append(Run(step, row, stop - row))
            room -= stop - row
    yield portion
