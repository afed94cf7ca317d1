"""How many steps to keep in flight, and how much work to put in each. See docs/pacing.md."""

import math
from typing import NamedTuple

import numpy as np

from p2p.ring.costs import Links, StepCost
from p2p.ring.stamps import Trip

MIN_CHUNK_TOKENS = 32
# Prompts may double the time between a running request's tokens, or add this much if that is more.
MAX_STALL_S = 0.25

# How sharp the corner is between waiting for the trip and waiting for the slowest server. Times
# vary, so close to the corner a ring waits for both.
_SHARPNESS = 16
# Plans this close are as good as each other.
_TOLERANCE = 0.01
# A fit takes a millisecond or two. At first every step is worth that.
_EAGER_STEPS = 12
_REFIT_S = 0.3
_SPARE = 1 / 16  # of a step
_DRAFT_SMOOTHING = 0.1
_PIECES = np.unique(np.geomspace(1, 4096, 64).round())


def max_depth(stages: int) -> int:
    """The ceiling on steps in flight. It sizes buffers, so it is the same on every stage."""
    return max(48, 2 * stages)


def max_prompt_tokens_in_flight(budget: int) -> int:
    """Sliding-window layers keep KV blocks for this many, on top of their window."""
    return max(budget, 4096)


class Load(NamedTuple):
    """What there is to do."""

    decoding: int  # requests past their prompt, in flight or not
    tokens_each: float = 1  # that one of those takes on a trip: more with drafts
    prompt_tokens: int = 0  # of the prompts that are on their way or could start now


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


class Ring(NamedTuple):
    """A model of the ring: servers that each work on one step at a time, and time in between."""

    costs: np.ndarray  # for each server: fixed, per token, per sampled token
    latency_s: float

    def drafting(self, seconds: float) -> "Ring":
        """With a drafter that adds so long to each step of the last stage."""
        costs = self.costs.copy()
        costs[-1, 0] += seconds
        return Ring(costs, self.latency_s)

    def serving_s(self, tokens: np.ndarray, sampled: np.ndarray) -> np.ndarray:
        """By server, then by step."""
        return self.costs[:, :1] + self.costs[:, 1:2] * tokens + self.costs[:, 2:] * sampled

    def trip_s(self, tokens: np.ndarray, sampled: np.ndarray) -> np.ndarray:
        return self.latency_s + self.serving_s(tokens, sampled).sum(axis=0)

    def round_s(self, depths: np.ndarray, load: Load, chunks: np.ndarray | float = 0) -> np.ndarray:
        """At each depth, the time in which every step in flight goes round once."""
        largest = np.ceil(load.decoding / depths) * load.tokens_each
        mean = load.decoding * load.tokens_each / depths
        mean_chunks = np.minimum(chunks, load.prompt_tokens / depths)
        trip_s = self.trip_s(largest + chunks, largest)
        busiest_s = depths * self.serving_s(mean + mean_chunks, mean).max(axis=0)
        return (trip_s**_SHARPNESS + busiest_s**_SHARPNESS) ** (1 / _SHARPNESS)


class Pacer:
    """Fits a model of the ring to the steps that come back, and plans the next ones on it."""

    def __init__(self, stages: int, fixed_depth: int | None = None) -> None:
        self.stages = stages
        self.fixed_depth = fixed_depth
        self.token_budget = 8192  # the most that a step can hold
        # Whether rank 0 schedules and reads results while its stage computes, as beside a GPU.
        self.host_overlaps = True
        self._host = StepCost(first_fixed_s=1e-3)
        self._stages = [StepCost() for _ in range(stages)]
        self._links = Links(stages)
        self._draft_s = self._fitted_at = 0.0
        self._steps = 0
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

    def observe(self, trip: Trip, host_s: float = 0.0) -> None:
        """Take in a step, and the time that rank 0 spent on it outside its stage."""
        self._steps += 1
        busy_s = [time.busy_s for time in trip.times]
        busy_s[-1] -= trip.draft_s
        for stage, seconds in zip(self._stages, busy_s, strict=True):
            stage.add(trip.work, seconds)
        self._host.add(trip.work, host_s)
        self._links.add(trip)
        self._draft_s += _DRAFT_SMOOTHING * (trip.draft_s - self._draft_s)

        if self._steps <= _EAGER_STEPS or trip.back_at - self._fitted_at > _REFIT_S:
            self._fitted_at = trip.back_at
            self._links.fit()
            self._fit()

    def _fit(self) -> None:
        host, *stages = (cost.fit() for cost in (self._host, *self._stages))
        links = [(0, token_s, 0) for token_s in self._links.token_s]
        first = [host, stages[0]] if self.host_overlaps else [host + stages[0]]
        self.ring = Ring(np.array([*links, *first, *stages[1:]]), self._links.latency_s)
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
            return Pace(1, 1, load.decoding, 0, self.token_budget)
        ring = self.ring.drafting(self._draft_s)
        depths = self._depths(load)
        chunks = np.zeros(len(depths))
        if load.prompt_tokens:
            chunks = np.minimum(self._chunk(load.prompt_tokens), self._harmless(depths, load))
        if chunks.any():
            depths, chunks = depths[chunks > 0], chunks[chunks > 0]
        tokens = load.decoding + np.minimum(depths * chunks, load.prompt_tokens)
        rates = tokens / ring.round_s(depths, load, chunks)

        # Changing the depth regroups the requests, and some of them wait for that.
        good = np.flatnonzero(rates >= (1 - _TOLERANCE) * rates.max())
        best = good[np.argmin(np.abs(depths[good] - self._depth))]
        if depths[best] != self._depth:
            best = np.flatnonzero(rates >= (1 - _TOLERANCE / 3) * rates.max())[0]
        depth = self._depth = int(depths[best])
        decodes = math.ceil(load.decoding / depth)

        sampled = np.array([decodes * load.tokens_each])
        serving_s = ring.serving_s(sampled + chunks[best], sampled)
        room = int((ring.latency_s + serving_s.sum()) / serving_s.max())
        room = self.fixed_depth or min(max(room, depth), max_depth(self.stages))
        spare = int(_SPARE * (decodes + chunks[best] / load.tokens_each))
        return Pace(depth, room, decodes, spare, max(int(chunks[best]), MIN_CHUNK_TOKENS))

    def _depths(self, load: Load) -> np.ndarray:
        """Those worth trying: every step must fit the budget, and have something in it."""
        if self.fixed_depth:
            return np.array([self.fixed_depth])
        most = load.decoding + math.ceil(load.prompt_tokens / MIN_CHUNK_TOKENS)
        most = min(max(most, 1), max_depth(self.stages))
        least = math.ceil(load.decoding * load.tokens_each / self.token_budget)
        return np.arange(min(max(least, 1), most), most + 1)

    def _chunk(self, prompt_tokens: int) -> float:
        """The piece that gets these tokens through soonest.

        Small pieces pay the fixed cost often. A large one leaves the later servers idle at the
        start, and the earlier ones at the end.
        """
        sizes = np.clip(np.ceil(prompt_tokens / _PIECES), MIN_CHUNK_TOKENS, None)
        sizes = np.minimum(sizes, min(self.token_budget, prompt_tokens))
        serving_s = self.ring.serving_s(sizes, np.zeros(1))
        trip_s = self.ring.latency_s + serving_s.sum(axis=0)
        at_once = np.minimum(
            self.fixed_depth or max_depth(self.stages),
            max_prompt_tokens_in_flight(self.token_budget) // sizes,
        )
        apart_s = np.maximum(serving_s.max(axis=0), trip_s / at_once)
        total_s = trip_s + (np.ceil(prompt_tokens / sizes) - 1) * apart_s
        return float(sizes[total_s <= (1 + _TOLERANCE / 3) * total_s.min()].min())

    def _harmless(self, depths: np.ndarray, load: Load) -> np.ndarray:
        """At each depth, the largest chunk that running requests can bear in every step."""
        if not load.decoding:
            return np.full(len(depths), np.inf)
        ring = self.ring
        alone = load._replace(prompt_tokens=0)
        alone_s = ring.round_s(self._depths(alone), alone).min()
        allowed_s = alone_s + max(alone_s, MAX_STALL_S)
        sampled = np.ceil(load.decoding / depths) * load.tokens_each
        serving_s = ring.serving_s(sampled, sampled)
        token_s = ring.costs[:, 1:2] + 1e-12
        on_the_trip = (allowed_s - ring.latency_s - serving_s.sum(axis=0)) / token_s.sum()
        in_queues = ((allowed_s / depths - serving_s) / token_s).min(axis=0)
        chunks = np.minimum(on_the_trip, in_queues)
        # A depth that leaves no room for the smallest chunk is of no use to prompts.
        return np.where(chunks >= MIN_CHUNK_TOKENS, chunks, 0)
