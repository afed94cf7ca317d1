"""How many steps to keep in flight, and how much work to put in each."""

import math
from typing import NamedTuple

import numpy as np

from p2p.planning.cost import Load
from p2p.planning.fitted import MIN_CHUNK_TOKENS, Fitted
from p2p.planning.fitting import Links, StepCost
from p2p.protocol.stamps import Trip

# Prompts may double the time between a running request's tokens, or add this much if that is more.
MAX_STALL_S = 0.25

# Plans this close are as good as each other.
_TOLERANCE = 0.01
# A fit takes a millisecond or two. At first every step is worth that.
_EAGER_STEPS = 12
_REFIT_S = 0.3
_SPARE = 1 / 16  # of a step
_DRAFT_SMOOTHING = 0.1


def max_depth(stages: int) -> int:
    """The ceiling on steps in flight. It sizes buffers, so it is the same on every stage."""
    return max(48, 2 * stages)


def max_prompt_tokens_in_flight(budget: int) -> int:
    """Sliding-window layers keep KV blocks for this many, on top of their window."""
    return max(budget, 4096)


class Pace(NamedTuple):
    depth: int  # steps in flight, among which the decoding requests are shared
    room: int  # steps in flight, if the next one brings a prompt
    decodes: int  # the most requests past their prompt in one step
    spare: int  # so many more go too, which does less harm than leaving them behind
    chunk: int  # the most prompt tokens in one step

    def sends(self, in_flight: int, ready: int, has_prompts: bool, result_is_back: bool) -> bool:
        """Whether a step should follow those in flight now, or wait for the next result."""
        if in_flight >= (self.room if has_prompts else self.depth):
            return False
        if ready >= max(self.decodes, 1):
            return True
        # A result that is already back goes first, so that its requests can fill the step.
        return not result_is_back and (has_prompts or ready > 0)

    def takes(self, ready: int) -> int:
        """How many of the ready requests go."""
        return ready if ready <= self.decodes + self.spare else self.decodes


class Pacer:
    """Fits a model of the ring to the steps that come back, and plans the next ones on it."""

    def __init__(self, stages: int, fixed_depth: int | None = None, ceiling: int = 0) -> None:
        self.stages, self._ceiling = stages, ceiling or max_depth(stages)
        self.fixed_depth = fixed_depth
        self.token_budget = 8192  # the most that a step can hold
        self._host = StepCost(first_fixed_s=1e-3)
        self._stages = [StepCost() for _ in range(stages)]
        self._links = Links(stages)
        self._draft_s = self._fitted_at = 0.0
        self._steps = 0
        self._unseen: list[tuple[Trip, float]] = []
        self._depth = stages
        self._fit()

    @property
    def depth(self) -> int:
        """That of the last plan."""
        return self.fixed_depth or self._depth

    def expect(self, latency_s: float) -> None:
        """Before a step goes onto an empty ring: the delay that the links themselves report."""
        if not self._steps:
            self._links.latency_s = latency_s
            self._fit()

    def forget_links(self, latency_s: float) -> None:
        """A stage that joins has another clock, and may be at another distance."""
        self._links = Links(self.stages)
        self._links.latency_s = latency_s
        self._unseen.clear()
        self._fitted_at = 0.0
        self._fit()

    def observe(self, trip: Trip, host_s: float = 0.0) -> None:
        """Take in a step, and the time that the scheduler spent on it."""
        self._steps += 1
        self._unseen.append((trip, host_s))
        if self._steps <= _EAGER_STEPS or trip.back_at - self._fitted_at > _REFIT_S:
            # All at once: between steps, a CPU stage's weights flush this code from the caches.
            for each in self._unseen:
                self._add(*each)
            self._unseen.clear()
            self._fitted_at = trip.back_at
            self._links.fit()
            self._fit()

    def _add(self, trip: Trip, host_s: float) -> None:
        busy_s = [time.busy_s for time in trip.times]
        busy_s[-1] -= trip.draft_s
        for stage, seconds in zip(self._stages, busy_s[: -trip.was_skipped or None], strict=False):
            stage.add(trip.work, seconds)
        self._host.add(trip.work, host_s)
        self._links.add(trip)
        self._draft_s += _DRAFT_SMOOTHING * (trip.draft_s - self._draft_s)

    def _fit(self) -> None:
        host, *stages = (cost.fit() for cost in (self._host, *self._stages))
        links = [(0, token_s, 0) for token_s in self._links.token_s]
        first = [stages[0], host]
        costs = np.array([*first, *links, *stages[1:]])
        self.ring = Fitted(costs, self._links.latency_s, slice(len(first), len(first) + len(links)))
        self._planned: tuple[tuple[Load, int | None], Pace] | None = None

    def round_s(self, requests: int, tokens_each: float, draft_s: float = 0.0) -> float:
        """The time for `requests` to make a trip, if drafting takes `draft_s` a step."""
        load = Load(max(requests, 1), tokens_each)
        return float(self.ring.drafting(draft_s).round_s(self._depths(load), load).min())

    def plan(self, load: Load) -> Pace:
        if self._planned is None or self._planned[0] != (load, self.fixed_depth):
            self._planned = (load, self.fixed_depth), self._plan(load)
        return self._planned[1]

    def _plan(self, load: Load) -> Pace:
        if self.fixed_depth == 1:
            return Pace(1, 1, int(load.decoding), 0, self.token_budget)
        ring = self.ring.drafting(self._draft_s)
        depths, chunks = self._choices(ring, load)
        tokens = load.decoding + np.minimum(depths * chunks, load.prompt_tokens)
        rates = tokens / ring.round_s(depths, load, chunks)

        # Changing the depth regroups the requests, and some of them wait for that.
        kept = (depths == self._depth) & (rates >= (1 - _TOLERANCE) * rates.max())
        best = np.argmax(kept if kept.any() else rates >= (1 - _TOLERANCE / 3) * rates.max())
        depth, chunk = int(depths[best]), int(chunks[best])
        self._depth = depth

        decodes = math.ceil(load.decoding / depth)
        sampled = decodes * load.tokens_each
        room = min(max(ring.holds(sampled + chunk, sampled), depth), self.max_steps)
        spare = int(_SPARE * (decodes + chunk / load.tokens_each))
        return Pace(depth, room, decodes, spare, max(chunk, MIN_CHUNK_TOKENS))

    @property
    def max_steps(self) -> int:
        return self.fixed_depth or self._ceiling

    def _depths(self, load: Load) -> np.ndarray:
        """Those worth trying: every step must fit the budget, and have something in it."""
        if self.fixed_depth:
            return np.array([self.fixed_depth])
        most = math.ceil(load.decoding + load.prompt_tokens / MIN_CHUNK_TOKENS)
        most = min(max(most, 1), self.max_steps)
        least = math.ceil(load.decoding * load.tokens_each / self.token_budget)
        return np.arange(min(max(least, 1), most), most + 1)

    def _choices(self, ring: Fitted, load: Load) -> tuple[np.ndarray, np.ndarray]:
        """Depths, and at each the prompt tokens for a step."""
        depths = self._depths(load)
        if not load.unsent:
            return depths, np.zeros(len(depths))
        budget = self.token_budget
        max_tokens = max_prompt_tokens_in_flight(budget)
        quickest = ring.quickest_chunk(load, self.max_steps, max_tokens, budget)
        if not load.decoding:
            return depths, np.full(len(depths), quickest)

        alone = Load(load.decoding, load.tokens_each)
        usual_s = ring.round_s(self._depths(alone), alone).min()
        bearable = ring.largest_chunks(depths, load, usual_s + max(usual_s, MAX_STALL_S))
        if not (fits := bearable >= MIN_CHUNK_TOKENS).any():
            fits = bearable == bearable.max()
        return depths[fits], np.minimum(bearable[fits].clip(MIN_CHUNK_TOKENS), quickest)
