"""How long a ring of stages takes over a batch of requests, and what it waits for."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from p2p.planning.pacing import max_depth
from p2p.planning.stage import Seconds, Step

# Headers and tags add this to a link's bytes, and each hop takes this long besides its delay.
_WIRE_FACTOR = 1.06
_HOP_S = 0.4e-3
# Times vary, so where a trip and the queue at the slowest stage are alike, a ring waits for both.
_SHARPNESS = 6
_PROMPT_PIECES = (128, 256, 512, 1024, 2048, 8192)
_ROUND_TRIP = "the link's round trip"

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


@dataclass(frozen=True)
class Ring:
    stages: Sequence[StageTime]
    link: Link
    token_bytes: float

    def speed(self, load: Load, at_once: int) -> Speed:
        spent, usual = self._run(load, at_once)
        seconds, limit = sum(spent.values()), max(spent, key=spent.__getitem__)
        # A long trip also keeps stages busy: it takes more steps, each of which reads the weights.
        near = replace(self, link=replace(self.link, rtt_s=0))
        if self.link.rtt_s and sum(near._run(load, at_once)[0].values()) < 2 / 3 * seconds:
            limit = _ROUND_TRIP
        return Speed(
            load.requests * load.output_tokens / seconds,
            1e3 * usual.seconds,
            1e3 * self._prompts(load, 1).seconds,
            usual.depth,
            limit,
        )

    def _run(self, load: Load, at_once: int) -> tuple[Seconds, _Phase]:
        """The whole time, and the commonest round.

        The first requests' prompts go in, later requests join as others end, and the last drain.
        """
        prompts = self._prompts(load, at_once)
        mixed = self._round(load, at_once, joining=1 / load.output_tokens)
        decoding = self._round(load, at_once, joining=0)
        mixed_rounds = (load.requests / at_once - 1) * load.output_tokens
        spent: Seconds = defaultdict(float)
        for phase, times in (prompts, 1), (mixed, mixed_rounds), (decoding, load.output_tokens - 1):
            spent[phase.limit] += phase.seconds * times
        return spent, mixed if mixed_rounds >= load.output_tokens else decoding

    def _prompts(self, load: Load, requests: int) -> _Phase:
        """Prompts go down the ring in pieces, one close behind another."""
        total = requests * load.prompt_tokens
        ceiling = max_depth(len(self.stages))

        def in_pieces(count: int) -> _Phase:
            one, every = self._times(Step(0, 0, total / count, load.prompt_tokens))
            if count > ceiling and every.seconds > ceiling * one.seconds:
                one = _Phase(every.seconds / ceiling, every.limit)
            behind = (count - 1) * one.seconds
            return _Phase(every.seconds + behind, (one if behind > every.seconds else every).limit)

        counts = {math.ceil(total / piece) for piece in _PROMPT_PIECES}
        return min(map(in_pieces, sorted(counts)), key=lambda phase: phase.seconds)

    def _round(self, load: Load, requests: int, joining: float) -> _Phase:
        """Every running request gains a token. `joining` is the share that brings its prompt."""

        @cache
        def at(depth: int) -> _Phase:
            each, prompt = requests / depth, load.prompt_tokens
            context = prompt + load.output_tokens / 2
            step = Step(each * (1 - joining), context, each * joining * prompt, prompt)
            one, every = self._times(step)
            # A step alone has no other to queue behind.
            queue_s = depth * one.seconds if depth > 1 else 0
            seconds = (queue_s**_SHARPNESS + every.seconds**_SHARPNESS) ** (1 / _SHARPNESS)
            return _Phase(seconds, (one if queue_s > every.seconds / 2 else every).limit, depth)

        # More steps are smaller, which shortens the trip but reads the weights more often.
        depths = range(min(requests, max_depth(len(self.stages))) if len(self.stages) > 1 else 1)
        return at(bisect_left(depths, True, lo=1, key=lambda d: at(d + 1).seconds >= at(d).seconds))

    def _times(self, step: Step) -> tuple[_Phase, _Phase]:
        """The longest that this step holds any one stage or link, and its whole trip."""
        holds = []
        for rank, stage in enumerate(self.stages):
            spent = stage(step)
            cause = max(spent, key=spent.__getitem__)
            holds.append(_Phase(sum(spent.values()), f"rank {rank}'s {cause}"))
        links = len(self.stages) - 1
        send_s = 8 * step.tokens * self.token_bytes * _WIRE_FACTOR / self.link.bits_per_s
        sending = _Phase(send_s, "the link's bandwidth")
        slowest = max([*holds, *[sending] * links], key=lambda phase: phase.seconds)
        working = max(holds, key=lambda phase: phase.seconds).limit
        delay_s = (links + 1) * (self.link.rtt_s / 2 + _HOP_S) if links else 0
        parts = {
            working: sum(hold.seconds for hold in holds),
            sending.limit: links * send_s,
            _ROUND_TRIP: delay_s,
        }
        return slowest, _Phase(sum(parts.values()), max(parts, key=parts.__getitem__))
