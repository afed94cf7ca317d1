"""A ring as rank 0 sees it at one moment. Totals count from rank 0's start, and never fall."""

from typing import Literal

import msgspec

# `broken` waits for a stage. `rejoining` has all stages, and one of them is still loading.
State = Literal["ready", "broken", "rejoining", "draining"]


class StageStatus(msgspec.Struct):
    rank: int
    first_layer: int
    last_layer: int
    # A peer chooses these two.
    host: str = ""
    device: str = ""
    reachable: bool = True
    busy_s: float = 0.0
    requests: int = 0  # whose state it holds
    kv_used_bytes: int = 0
    kv_bytes: int = 0
    peak_bytes: int = 0  # of its process
    peak_device_bytes: int = 0


class HopStatus(msgspec.Struct):
    """The link from one stage to the next."""

    source: int
    target: int
    path: Literal["direct", "relayed", "down"]
    rtt_s: float = 0.0
    sent_bytes: int = 0
    bytes_per_s: float | None = None  # what it can carry, once large frames have crossed it


class RingStatus(msgspec.Struct):
    model: str
    at_s: float  # on a clock that only differences mean anything on
    state: State
    reason: str  # why it is broken or rejoining; may quote a peer
    stages: list[StageStatus]
    hops: list[HopStatus]  # none with one stage
    steps: int = 0
    steps_in_flight: int = 0
    generated_tokens: int = 0
    request_trips: int = 0  # trips that gave a request tokens, counted for each request
    running: int = 0
    waiting: int = 0
    recoveries: int = 0
