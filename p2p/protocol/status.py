"""A ring or a pool as rank 0 sees it at one moment. Totals count from its start."""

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


POOL_STATUS_VERSION = 1

# For memory; for members to fetch and load their layers; for the ring to start.
PoolState = Literal["waiting", "preparing", "loading", "ready"]
Role = Literal["stage", "preparing", "spare", "leaving", "unusable"]


class DeviceStatus(msgspec.Struct):
    name: str
    is_cpu: bool
    count: int
    usable_bytes: int  # of each
    offered_bytes: int
    bytes_per_s: float
    flops: float


OUTCOMES = ("passed", "failed", "unclear")


class AuditCounts(msgspec.Struct):
    """Since the leader started."""

    passed: int = 0
    failed: int = 0
    unclear: int = 0  # failures that a member before it could have caused
    error: float | None = None  # in the latest, as a multiple of an honest stage's rounding


class MemberStatus(msgspec.Struct):
    """Its texts are the member's own words."""

    name: str
    id: str
    is_leader: bool
    role: Role
    layers: list[tuple[int, int]]  # the first and the last, on each device
    next_layers: list[tuple[int, int]]  # that it is getting ready to hold
    devices: list[DeviceStatus]
    doing: str
    done_bytes: int  # of what it is downloading
    total_bytes: int
    fetched_bytes: int  # of this model, since it started
    problem: str
    path: Literal["direct", "relayed"] | None  # to the leader
    rtt_s: float | None
    paths: dict[str, Literal["direct", "relayed", "down"]]  # to the other members, by name
    audits: AuditCounts = msgspec.field(default_factory=AuditCounts)
    is_suspect: bool = False  # it has failed one, and is being checked again


class Change(msgspec.Struct):
    at: float  # Unix time
    text: str
    is_warning: bool


class PoolStatus(msgspec.Struct, kw_only=True):
    version: int = POOL_STATUS_VERSION
    at: float = 0.0  # Unix time
    model: str
    state: PoolState
    reason: str  # what it lacks, or why the plan is as it is
    members: list[MemberStatus]  # in the order that steps go, and then the others
    changes: list[Change]
    plans: int  # since the leader started
    can_switch: bool
    dtype: str | None  # as the leader was given them
    max_model_len: int | None
    audit_rate: float = 0.0
    audit_problem: str = ""  # why there are none all the same
    expelled: int = 0  # members that audits have removed, since the leader started
