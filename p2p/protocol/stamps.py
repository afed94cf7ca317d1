"""What each stage writes on a step as it passes. Part of the protocol, like `messages`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

from p2p.protocol.wire import Seconds, Wire

Bytes = Annotated[int, msgspec.Meta(ge=0, lt=2**60)]
Instant = Annotated[float, msgspec.Meta(ge=-1e10, le=1e10)]


class StageTime(Wire):
    """Times on one stage's own clock, which shares no origin with another's."""

    busy_s: Seconds
    held_s: Seconds  # from arrival to departure, queueing included
    arrived_at: Instant = 0.0
    arrived_bytes: Bytes = 0
    peak_bytes: Bytes = 0  # the process's resident memory
    peak_device_bytes: Bytes = 0


class Work(NamedTuple):
    """What a step's cost depends on."""

    tokens: int
    sampled: int  # the tokens that need logits: all but those inside a prompt


class Hop(NamedTuple):
    """A message on a link. Its two instants are on different clocks."""

    left_at: float
    arrived_at: float
    size: int


@dataclass(frozen=True)
class Trip:
    """One step, all the way round."""

    work: Work
    times: Sequence[StageTime]
    back_at: float  # on the first stage's clock
    result_bytes: int
    draft_s: float = 0.0
    was_skipped: bool = False  # by the last stage

    def hops(self) -> list[Hop]:
        """By the rank that sent."""
        arrivals = [(time.arrived_at, time.arrived_bytes) for time in self.times[1:]]
        arrivals.append((self.back_at, self.result_bytes))
        return [
            Hop(time.arrived_at + time.held_s, *arrival)
            for time, arrival in zip(self.times, arrivals, strict=True)
        ]
