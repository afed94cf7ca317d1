"""What a system is asked to do once, and what is recorded of it."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from p2p.cli.bench import prompts

Prompts = Literal["short", "chat", "edit", "long"]
MAX_REQUESTS = {
    "short": prompts.MAX_REQUESTS,
    "chat": len(prompts.CHATS),
    "edit": len(prompts.EDITS),
    "long": 1,
}


class Workload(msgspec.Struct, frozen=True):
    """Greedy requests, all sent at once."""

    prompts: Prompts = "short"
    requests: int = 256
    tokens: int = 32  # of each answer; a chat's may end sooner
    turn: int = 0  # which chats or edits: each round takes the next ones

    @property
    def is_chat(self) -> bool:
        return self.prompts in ("chat", "edit")

    def texts(self) -> list[str]:
        if not self.is_chat:
            return prompts.short(self.requests) if self.prompts == "short" else [prompts.long()]
        pool = prompts.CHATS if self.prompts == "chat" else prompts.EDITS
        return [pool[(self.turn * self.requests + n) % len(pool)] for n in range(self.requests)]

    def at_most(self, requests: int, tokens: int) -> Self:
        return replace(self, requests=min(self.requests, requests), tokens=min(self.tokens, tokens))


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """One run of a workload. A list has an entry for each stage, or is empty if none is known."""

    requests: int
    prompt_tokens: int
    tokens: int
    trips: int  # summed over the requests: the engine's outputs that carried tokens
    elapsed_s: float
    first_token_s: float  # the median request's
    token_s: float | None  # the median time from one token of a request to its next
    token_p99_s: float | None
    cpu_s: float  # of rank 0's process
    answers: str = ""  # a digest of the tokens
    steps: int | None = None
    preemptions: int | None = None
    busy_s: list[float] = []
    sent_bytes: list[int] = []  # in messages
    wire_bytes: list[int] = []  # in packets, headers and acknowledgements included
    peak_bytes: list[int] = []
    peak_gpu_bytes: list[int] = []
    peak_outside_kv_bytes: list[int] = []
    idle_cpu_s: float = 0  # what the systems that were not being measured used meanwhile

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.elapsed_s

    @property
    def tokens_per_trip(self) -> float:
        return self.tokens / self.trips

    @property
    def bytes_per_token(self) -> float | None:
        """Between all stages, for each token that went through the model."""
        sent = self.wire_bytes or self.sent_bytes
        return sum(sent) / (self.prompt_tokens + self.tokens - self.requests) if sent else None


def timed(
    arrivals: Iterable[Sequence[float]],
    started: float,
    ended: float,
    prompt_tokens: int,
    cpu_s: float,
) -> Run:
    """From each request's token times. Tokens that came together share the wait for them."""
    firsts, gaps = [], []
    tokens = trips = 0
    for times in arrivals:
        bursts = [(at, len(list(same))) for at, same in itertools.groupby(times)]
        firsts.append(times[0] - started)
        tokens += len(times)
        trips += len(bursts)
        for (before, _), (at, count) in itertools.pairwise(bursts):
            gaps += [(at - before) / count] * count
    gaps.sort()
    return Run(
        requests=len(firsts),
        prompt_tokens=prompt_tokens,
        tokens=tokens,
        trips=trips,
        elapsed_s=ended - started,
        first_token_s=statistics.median(firsts),
        token_s=statistics.median(gaps) if gaps else None,
        token_p99_s=gaps[math.ceil(0.99 * len(gaps)) - 1] if gaps else None,
        cpu_s=cpu_s,
    )


class Spread(msgspec.Struct, frozen=True):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])
