"""How long a ring of stages takes over a batch of requests, and what it waits for."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from p2p.planning import cost
from p2p.planning.pacing import max_depth
from p2p.planning.stage import Seconds, Step

# Headers and tags add this to a link's bytes, and each hop takes this long besides its delay.
WIRE_FACTOR = 1.06
HOP_S = 0.4e-3
_PROMPT_PIECES = (128, 256, 512, 1024, 2048, 8192)
_ROUND_TRIP, _BANDWIDTH = "the link's round trip", "the link's bandwidth"

StageTime = Callable[[Step], Seconds]


@dataclass(frozen=True)
class Link:
    rtt_s: float = 0.0
    bits_per_s: float = math.inf


@dataclass(frozen=True)
class Load:
    """All the requests are there at the start."""

    requests: int
    prompt_tokens: int
    output_tokens: int

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float  # generated tokens over the whole time, prompts included
    ms_per_token: float  # between two tokens of one request
    ttft_ms: float  # for a request that has the ring to itself
    steps_in_flight: int
    limit: str


@dataclass(frozen=True)
class _Phase:
    seconds: float
    limit: str
    depth: int = 1


@dataclass
class Predicted(cost.CostModel):
    """The cost model with the times that stages should take, for requests like the load's."""

    stages: Sequence[StageTime]
    link: Link
    token_bytes: float
    load: Load

    def __post_init__(self) -> None:
        self._links = len(self.stages) - 1
        self.latency_s = len(self.stages) * (self.link.rtt_s / 2 + HOP_S) if self._links else 0
        self._spent = cache(self._spent_on)

    def serving_s(self, tokens: Any, sampled: Any) -> np.ndarray:
        steps = np.broadcast(tokens, sampled)
        return np.array([[sum(each.values()) for each in self._spent(*step)] for step in steps]).T

    def speed(self, at_once: int) -> Speed:
        load = self.load
        spent, usual = self._run(at_once)
        seconds, limit = sum(spent.values()), max(spent, key=spent.__getitem__)
        # A long trip also keeps stages busy: it takes more steps, each of which reads the weights.
        near = replace(self, link=replace(self.link, rtt_s=0))
        if self.link.rtt_s and sum(near._run(at_once)[0].values()) < 2 / 3 * seconds:
            limit = _ROUND_TRIP
        return Speed(
            load.requests * load.output_tokens / seconds,
            1e3 * usual.seconds,
            1e3 * self._prompts(1).seconds,
            usual.depth,
            limit,
        )

    def _run(self, at_once: int) -> tuple[Seconds, _Phase]:
        """The whole time, and the commonest round.

        The first requests' prompts go in, later requests join as others end, and the last drain.
        """
        load, prompts = self.load, self._prompts(at_once)
        mixed = self._round(at_once, joining=1 / load.output_tokens)
        decoding = self._round(at_once, joining=0)
        mixed_rounds = (load.requests / at_once - 1) * load.output_tokens
        spent: Seconds = defaultdict(float)
        for phase, times in (prompts, 1), (mixed, mixed_rounds), (decoding, load.output_tokens - 1):
            spent[phase.limit] += phase.seconds * times
        return spent, mixed if mixed_rounds >= load.output_tokens else decoding

    def _prompts(self, requests: int) -> _Phase:
        total = requests * self.load.prompt_tokens
        sizes = np.ceil(total / np.unique(np.ceil(total / np.array(_PROMPT_PIECES))))
        seconds = self.prompts_s(total, sizes, max_depth(len(self.stages)))
        least_s = float(seconds.min())
        return _Phase(least_s, self._limit(sizes[seconds.argmin()], 0, least_s))

    def _round(self, requests: int, joining: float) -> _Phase:
        """Every running request gains a token. `joining` is the share that brings its prompt."""
        prompts = requests * joining * self.load.prompt_tokens
        load = cost.Load(requests * (1 - joining), unsent=prompts)

        @cache
        def round_s(depth: int) -> float:
            return float(self.round_s(np.array([depth]), load, prompts / depth)[0])

        # More steps are smaller, which shortens the trip but reads the weights more often.
        depths = range(min(requests, max_depth(len(self.stages))) if self._links else 1)
        depth = bisect_left(depths, True, lo=1, key=lambda d: round_s(d + 1) >= round_s(d))
        each = load.decoding / depth
        seconds = round_s(depth)
        return _Phase(seconds, self._limit(each + prompts / depth, each, seconds, depth), depth)

    def _spent_on(self, tokens: float, decodes: float) -> list[Seconds]:
        """A step's time on each stage, and then on each link."""
        prompt = self.load.prompt_tokens
        step = Step(decodes, prompt + self.load.output_tokens / 2, tokens - decodes, prompt)
        send_s = 8 * tokens * self.token_bytes * WIRE_FACTOR / self.link.bits_per_s
        return [*(stage(step) for stage in self.stages), *[{_BANDWIDTH: send_s}] * self._links]

    def _limit(self, tokens: float, decodes: float, seconds: float, depth: int = 1) -> str:
        """What such steps mostly wait for: the slowest server if they queue, or else their trip."""
        spent, count = self._spent(tokens, decodes), len(self.stages)
        each_s = [sum(server.values()) for server in spent]
        rank = int(np.argmax(each_s[:count]))
        working = f"rank {rank}'s {max(spent[rank], key=spent[rank].__getitem__)}"
        trip_s = self.latency_s + sum(each_s)
        if seconds > 2 * trip_s or (depth > 1 and depth * max(each_s) > trip_s / 2):
            return working if each_s[rank] == max(each_s) else _BANDWIDTH
        parts = {working: sum(each_s[:count]), _BANDWIDTH: sum(each_s[count:])}
        parts[_ROUND_TRIP] = self.latency_s
        return max(parts, key=parts.__getitem__)
