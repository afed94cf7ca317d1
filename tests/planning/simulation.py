"""A ring in simulated time, driven by the real pacer as `RingScheduler` drives it.

Every stage and link serves its steps in order, so a step's whole trip is known when it leaves.
"""

import random
from collections import deque
from dataclasses import dataclass, field

from p2p.planning.cost import Load
from p2p.planning.pacing import Pacer, max_prompt_tokens_in_flight
from p2p.protocol.stamps import StageTime, Trip, Work


@dataclass
class Hardware:
    stages: list[tuple[float, float, float]]  # seconds: fixed, per token, per sampled token
    rtt_s: float
    bits_per_s: float
    token_bytes: int
    host: tuple[float, float, float] = (3e-4, 1e-6, 3e-5)
    noise: float = 0.0
    copy_s: float = 0.0  # for a byte, at a link's ends: it delays a message, but not the next one


def gpus(stages, rtt_s=0.1, bits_per_s=1e9):
    return Hardware([(0.012, 0, 0)] * stages, rtt_s, bits_per_s, 10240, noise=0.02)


def cpus(rtt_s=0.1, bits_per_s=1e8):
    stages = [(0.009, 2.6e-4, 2.2e-4), (0.010, 2e-4, 3e-4)]
    return Hardware(stages, rtt_s, bits_per_s, 2304, noise=0.08)


@dataclass
class Request:
    prompt: int  # tokens still to send
    wanted: int
    arrives_at: float = 0.0
    sent: int = 0
    token_times: list[float] = field(default_factory=list)


def requests(count, prompt=20, wanted=32):
    return [Request(prompt, wanted) for _ in range(count)]


def _seconds(cost, work):
    return cost[0] + cost[1] * work.tokens + cost[2] * work.sampled


class Simulation:
    def __init__(self, hardware, fixed_depth=None, places=1024, seed=0):
        self.hardware, self.places = hardware, places
        count = len(hardware.stages)
        self.pacer = Pacer(count, fixed_depth)
        self.pacer.expect(count * hardware.rtt_s / 2)
        self.now = 0.0
        self.trips = []
        self.stalls = {}  # step number: seconds that it takes on top, on the last stage
        self.draft_s = 0.0
        self._random = random.Random(seed)
        self._clocks = [0.0] + [self._random.uniform(-1e5, 1e5) for _ in range(count - 1)]
        self._stage_free, self._link_free = [0.0] * count, [0.0] * count
        self._last_arrival = [0.0] * count

    def run(self, requests):
        """Returns how long they took. Their times of arrival count from now."""
        started = self.now
        coming = deque(sorted(requests, key=lambda request: request.arrives_at))
        waiting, ready, flying = deque(), deque(), deque()
        decoding = 0
        while coming or waiting or decoding:
            while coming and started + coming[0].arrives_at <= self.now:
                waiting.append(coming.popleft())
            admissible = list(waiting)[: self.places - decoding]
            in_flight = sum(trip.work.tokens - trip.work.sampled for trip, _ in flying)
            unsent = sum(request.prompt for request in admissible)
            sent = max(in_flight, waiting[0].sent) if unsent else 0
            pace = self.pacer.plan(Load(decoding, 1, unsent, sent))
            most = max_prompt_tokens_in_flight(self.pacer.token_budget)
            chunk = pace.chunk if unsent and in_flight + pace.chunk <= most else 0

            back = bool(flying) and flying[0][0].back_at <= self.now
            if flying and not pace.sends(len(flying), len(ready), chunk > 0, back):
                trip, sampled = flying.popleft()
                self.now = max(self.now, trip.back_at)
                host_s = _seconds(self.hardware.host, trip.work)
                self.now += host_s / 2
                self.pacer.observe(trip, host_s)
                for request in sampled:
                    request.token_times.append(self.now - started)
                ready.extend(r for r in sampled if len(r.token_times) < r.wanted)
                decoding -= sum(len(r.token_times) == r.wanted for r in sampled)
            elif ready or chunk:
                sampled = [ready.popleft() for _ in range(pace.takes(len(ready)))]
                tokens = rows = len(sampled)
                for request in admissible:
                    if not (taken := min(request.prompt, chunk)):
                        break
                    request.prompt -= taken
                    request.sent += taken
                    chunk, tokens, rows = chunk - taken, tokens + taken, rows + 1
                    if not request.prompt:
                        sampled.append(waiting.popleft())
                        decoding += 1
                flying.append((self._send(Work(tokens, rows)), sampled))
            else:
                self.now = started + coming[0].arrives_at
        return self.now - started

    def _send(self, work):
        hardware, last = self.hardware, len(self.hardware.stages) - 1
        self.now += _seconds(hardware.host, work) / 2
        arrived, size, times = self.now, 0, []
        for rank, cost in enumerate(hardware.stages):
            busy_s = _seconds(cost, work) * self._random.lognormvariate(0, hardware.noise)
            busy_s += self.draft_s + self.stalls.get(len(self.trips), 0) if rank == last else 0
            done = self._stage_free[rank] = max(arrived, self._stage_free[rank]) + busy_s
            times.append(StageTime(busy_s, done - arrived, arrived + self._clocks[rank], size))
            size = 16 * work.sampled if rank == last else hardware.token_bytes * work.tokens
            sending_s = 8 * size / hardware.bits_per_s
            self._link_free[rank] = max(done, self._link_free[rank]) + sending_s
            jitter_s = self._random.expovariate(1) * hardware.noise / 100
            arrived = self._link_free[rank] + hardware.rtt_s / 2 + jitter_s + hardware.copy_s * size
            arrived = self._last_arrival[rank] = max(arrived, self._last_arrival[rank])
        self.trips.append(Trip(work, times, arrived, size, self.draft_s))
        return self.trips[-1]
