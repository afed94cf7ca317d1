"""Takes a batch of requests through the stages, and says which stage, if any, each shows up."""

from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np
import torch

from p2p.engine import values
from p2p.engine.audit import errors, layers, states
from p2p.engine.audit.layers import Job
from p2p.engine.audit.states import State
from p2p.engine.stage import int8
from p2p.errors import P2PError
from p2p.node.pipe import Pipe
from p2p.protocol import messages
from p2p.protocol.audit_messages import Batch, Borrow, Case, Verdict
from p2p.protocol.messages import Setup
from p2p.settings import Settings

_BEYOND_ROUNDING = 0.3  # a usual error that neither rounding nor near-ties explain
# The search for the experts that a stage chose. Early tokens sway all that follow, late ones few.
_ROUNDS, _TRIES, _SEARCHED_TOKENS, _SEARCHED_AT_ONCE = 3, 16, 128, 16
_UNSEEN_TIES = 4  # times the usual error, for those in a prefix that has no rows


class _Check:
    """Of one request, a stage at a time."""

    def __init__(self, batch: Batch, case: Case) -> None:
        self.verdict, self._batch, self._case = Verdict([]), batch, case
        self.job = self.twins_job = Job(case.tokens, case.adapter, {})
        self._rows = slice(case.start, None)
        self._widened = 1.0  # by how much more than their twin the leader's own layers err

    def begin(self, stage: int, reference: State, twin: State) -> None:
        case, self._stage, self._reference = self._case, stage, reference
        self._twin = states.like(reference, twin) or twin
        # A stage passes on the kind of activations that it was sent.
        if any(form.dtype == int8.WIRE_DTYPE for form, _ in case.links[max(stage - 1, 0)]):
            self._twin = states.through_int8(self._twin)
        sent = states.unpacked(case.links[stage], len(case.tokens) - case.start)
        self._sent = states.like(states.part(reference, self._rows), sent) or {}
        self._added = states.distance(reference, self.job.state)[self._rows].clip(min=1e-30)
        self._twins = states.distance(reference, self._twin)[self._rows] / self._added
        leeway = self._widened * (_UNSEEN_TIES if self._batch.has_experts and case.start else 1)
        self._usual = max(self._batch.floors[stage], leeway * errors.usual(self._twins))
        self.compare(reference)

    def compare(self, reference: State) -> None:
        if not self._sent:
            self._errors = np.full(len(self._twins), np.inf)
            self.fault = "its activations are not of the model's form"
            return
        self._errors = self._errors_against(reference)
        prompt_rows = max(self._case.prompt_len - self._case.start, 0)
        given = self._errors, self._twins, self._usual, prompt_rows
        self.fault = errors.fault(*given, self._batch.has_experts)

    def end(self) -> None:
        """What the next stage was really sent takes the place of what was computed."""
        batch, median = self._batch, float(np.median(self._errors))
        self.verdict.errors.append(median / self._usual)
        if not batch.is_own[self._stage]:
            self.verdict.fault = self.fault
        elif median > max(_BEYOND_ROUNDING, 2 * self._usual):
            raise P2PError("the auditor cannot reproduce the leader's own layers.")
        else:
            self._widened *= max(median / self._usual, 1)
        if self._sent:
            prefixes = (
                states.part(s, slice(self._case.start)) for s in (self._reference, self._twin)
            )
            self.job, self.twins_job = (
                Job(self.job.tokens, self.job.adapter, states.joined(prefix, self._sent))
                for prefix in prefixes
            )

    @property
    def may_be_ties(self) -> bool:
        is_near = np.quantile(self._errors, 0.25) < _BEYOND_ROUNDING
        return bool(self.fault and is_near and self._case.start < _SEARCHED_TOKENS)

    def tries(self, seeds: range) -> list[Job]:
        """In each, the tokens that are off have their routers nudged in another way."""
        tokens, start = self.job.tokens[:_SEARCHED_TOKENS], self._case.start
        is_off = torch.zeros(len(tokens), dtype=torch.bool)
        is_off[start:] = torch.from_numpy(
            self._errors[: len(tokens) - start] > errors.OFF * self._usual
        )
        state = states.part(self.job.state, slice(len(tokens)))
        if not len(self.job.seeds):
            self.job.seeds = torch.zeros(len(tokens), dtype=torch.long)
        return [
            Job(tokens, self.job.adapter, state, self.job.seeds.where(~is_off, n)) for n in seeds
        ]

    def keep_best(self, tries: list[Job], outputs: list[State]) -> None:
        """Of each token's nudges, if that brings it clearly nearer to what the stage sent."""
        tried = np.stack(list(map(self._errors_against, outputs)))
        for row in np.flatnonzero(tried.min(0) < 0.8 * self._errors[: tried.shape[1]]):
            position = self._case.start + int(row)
            self.job.seeds[position] = tries[tried[:, row].argmin()].seeds[position]

    def _errors_against(self, reference: State) -> np.ndarray:
        """Which may be of the request's first tokens alone."""
        reference = states.part(reference, self._rows)
        first = slice(len(next(iter(reference.values()))))
        distances = states.distance(reference, states.part(self._sent, first))
        return np.asarray(np.nan_to_num(distances, nan=np.inf, posinf=np.inf) / self._added[first])


def judge(node: Pipe, settings: Settings, batch: Batch) -> list[Verdict]:
    torch.set_num_threads(1)  # A process with threads cannot be forked.
    setup = msgspec.convert(values.unpack(messages.decode(batch.setup).args), Setup)
    dtype, checks = str(setup.options["dtype"]), [_Check(batch, case) for case in batch.cases]

    def through(
        slices: list[tuple[int, int]], dtypes: list[str], *jobs: list[Job]
    ) -> list[list[State]]:
        """Each list in its dtype. A slice's weights are fetched once for all."""
        lists = list(jobs)
        for start, stop in slices:
            node.send(messages.encode(Borrow(start, stop)))
            run = partial(layers.run, settings, messages.decode(node.receive()[0]), setup)
            lists = list(map(run, dtypes, lists))
        return [[job.state for job in each] for each in lists]

    for stage, slices in enumerate(batch.slices):
        if not (left := [check for check in checks if not check.verdict.fault]):
            break
        jobs = [check.job for check in left], [check.twins_job for check in left]
        computed = through(slices, list(dict.fromkeys(["float32", dtype])), *jobs)
        for check, reference, twin in zip(left, computed[0], computed[-1], strict=True):
            check.begin(stage, reference, twin)
        doubted = [
            c for c in left if batch.has_experts and not batch.is_own[stage] and c.may_be_ties
        ]
        for at in range(0, len(doubted), _SEARCHED_AT_ONCE):
            compute = lambda jobs: through(slices, ["float32"], jobs)[0]  # noqa: B023, E731
            _follow_ties(doubted[at : at + _SEARCHED_AT_ONCE], compute)
        for check in left:
            check.end()
    return [check.verdict for check in checks]


def _follow_ties(checks: list[_Check], compute: Callable[[list[Job]], list[State]]) -> None:
    """Where a router nearly ties, an honest stage may pick another expert. That token is then far
    off, and those that attend to it somewhat. So look for a reference that picks as the stage did.
    """
    for first in range(1, _ROUNDS * _TRIES, _TRIES):
        tries = [check.tries(range(first, first + _TRIES)) for check in checks]
        outputs = iter(compute([job for each in tries for job in each]))
        for check, own in zip(checks, tries, strict=True):
            check.keep_best(own, [next(outputs) for _ in own])
        for check, reference in zip(checks, compute([c.job for c in checks]), strict=True):
            check.compare(reference)
        if not (checks := [check for check in checks if check.fault]):
            return
