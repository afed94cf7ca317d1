"""A simulated day of bursty load, under the scaling function that a fleet runs."""

import argparse
import heapq
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from p2p.deploy.fleet.scaling import Decision, Load, Policy, decide

HOUR_S, DAY_S = 3600, 86400
START_S = 300
TARGET = 0.5
# A replica runs `target_requests` at once, so the highest bursts need all four.
POLICY = Policy(max_replicas=4)

_ANSWER_S = 20  # on average
_WORKING_HOURS = range(8, 20)
_BURST_HOURS = (2, 6, *_WORKING_HOURS, 22)

Request = tuple[float, float]  # when it comes, and how long it takes once it runs


def bursty_day(seed: int) -> list[Request]:
    """A request a minute from 8 to 20 o'clock, and fifteen bursts."""
    rng = np.random.default_rng(seed)
    spells: list[tuple[float, float, float]]  # from when, for how long, and requests a second
    spells = [(_WORKING_HOURS.start * HOUR_S, len(_WORKING_HOURS) * HOUR_S, 1 / 60)]
    for hour in _BURST_HOURS:
        length_s = rng.uniform(600, 2400)
        spells.append(
            (hour * HOUR_S + rng.uniform(0, HOUR_S - length_s), length_s, rng.uniform(1, 6))
        )
    arrivals = [rng.uniform(at, at + s, rng.poisson(rate * s)) for at, s, rate in spells]
    times = np.sort(np.concatenate(arrivals))
    return list(zip(times.tolist(), rng.exponential(_ANSWER_S, len(times)).tolist(), strict=True))


@dataclass
class _Replica:
    ready_at: float
    ends: list[float] = field(default_factory=list)  # a heap, of its running requests
    is_draining: bool = False


@dataclass
class Outcome:
    replica_s: int = 0  # starting and draining count too
    starts: int = 0
    waits_s: list[float] = field(default_factory=list)


def simulate(
    policy: Policy, requests: Sequence[Request], seconds: int, start_s: float = START_S
) -> Outcome:
    """In steps of a second, for `seconds` and until every request has its answer."""
    coming, queue = deque(requests), deque[Request]()
    replicas = [_Replica(0) for _ in range(policy.min_replicas)]
    decision, outcome, now, running = Decision(0), Outcome(), 0, 0
    while now < seconds or coming or queue or running:
        while coming and coming[0][0] < now + 1:
            queue.append(coming.popleft())
        for replica in replicas:
            while replica.ends and replica.ends[0] <= now:
                heapq.heappop(replica.ends)
                running -= 1
        replicas = [each for each in replicas if each.ends or not each.is_draining]
        active = [each for each in replicas if not each.is_draining]
        ready = [each for each in active if each.ready_at <= now]
        while queue and ready:
            ends = min((each.ends for each in ready), key=len)
            if len(ends) >= policy.target_requests:
                break
            came, takes_s = queue.popleft()
            outcome.waits_s.append(max(0, now - came))
            heapq.heappush(ends, max(now, came) + takes_s)
            running += 1

        load = Load(len(queue) + running, starting=len(active) - len(ready))
        decision = decide(policy, decision, load, now)
        active.sort(key=lambda each: (each.ready_at > now, -len(each.ends)))
        for replica in active[decision.replicas :]:
            replica.is_draining = True
        for _ in range(decision.replicas - len(active)):
            if draining := [each for each in replicas if each.is_draining]:
                draining[0].is_draining = False
            else:
                replicas.append(_Replica(now + start_s))
                outcome.starts += 1
        outcome.replica_s += len(replicas)
        now += 1
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    requests = bursty_day(abs(parser.parse_args().seed))
    most = POLICY.max_replicas
    print(f"{len(requests)} requests; a start takes {START_S} s; waits are in seconds")
    print("min_replicas  hours  share  starts   mean  median  95th  99th  longest  over 10 s")
    shares = []
    for least in (0, 1, 2, most):
        day = simulate(replace(POLICY, min_replicas=least), requests, DAY_S)
        shares.append(day.replica_s / (most * DAY_S))
        p50, p95, p99, p100 = np.percentile(day.waits_s, (50, 95, 99, 100))
        print(
            f"{least:12}{day.replica_s / HOUR_S:7.1f}{shares[-1]:7.2f}{day.starts:8}"
            f"{statistics.fmean(day.waits_s):7.1f}{p50:8.0f}{p95:6.0f}{p99:6.0f}{p100:9.0f}"
            f"{statistics.fmean(wait > 10 for wait in day.waits_s):11.0%}"
        )
    print(f"share of always-on device-hours: {shares[0]:.2f} (target: at most {TARGET})")
    if shares[0] > TARGET:
        raise SystemExit("error: the target was missed.")


if __name__ == "__main__":
    main()
