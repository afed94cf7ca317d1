"""How many replicas a load needs. Plain values in, a decision out: no clock and no I/O."""

import math
from dataclasses import dataclass

# A replica is stopped only if the others would be this full at most. The gap between this and
# the load that starts one is what keeps the fleet from flapping.
SLACK = 0.7
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 5, 600


@dataclass(frozen=True)
class Policy:
    min_replicas: int = 0
    max_replicas: int = 1
    target_requests: int = 32
    target_kv_use: float = 0.85
    scale_up_after_s: float = 10
    scale_down_after_s: float = 300


@dataclass(frozen=True)
class Load:
    requests: int  # queued, or open on a replica
    kv_use: float = 0  # the ready replicas' shares in use, added up
    starting: int = 0  # replicas that will take requests, and do not yet
    listed: int = 0  # ready replicas that are not the fleet's to start or stop


@dataclass(frozen=True)
class Decision:
    """How many replicas to run, with all that the next decision needs of the past."""

    replicas: int
    short_since: float | None = None  # they have been too few since then
    spare_since: float | None = None  # they have been too many since then
    max_kept: int = 0  # the most that any moment since `spare_since` needed


def decide(policy: Policy, last: Decision, load: Load, now: float) -> Decision:
    have = _bounded(policy, last.replicas)
    by_requests = load.requests / policy.target_requests
    by_kv = load.kv_use / policy.target_kv_use if load.requests else 0

    # A full cache does not tell how much more is needed, so it asks for one start at a time.
    need = _bounded(
        policy, math.ceil(max(by_requests, 0 if load.starting else by_kv)) - load.listed
    )
    if need > have:
        since = now if last.short_since is None else last.short_since
        if now - since >= policy.scale_up_after_s:
            return Decision(need)
        return Decision(have if have or load.listed else 1, short_since=since)

    keep = _bounded(policy, math.ceil(max(by_requests, by_kv) / SLACK) - load.listed)
    if keep >= have:
        return Decision(have)
    since = now if last.spare_since is None else last.spare_since
    most = max(keep, last.max_kept)
    if now - since >= policy.scale_down_after_s:
        return Decision(most)
    return Decision(have, spare_since=since, max_kept=most)


def backoff_s(crashes: int) -> float:
    """The wait before the next start, after so many crashes in a row."""
    if crashes < 2:
        return 0
    return min(_FIRST_BACKOFF_S * 2 ** min(crashes - 2, 16), _LONGEST_BACKOFF_S)


def _bounded(policy: Policy, replicas: int) -> int:
    return max(policy.min_replicas, min(replicas, policy.max_replicas))
