"""The estimate for one cut, and the search for the best."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from p2p.errors import P2PError
from p2p.planning.devices import Device
from p2p.planning.model import Model
from p2p.planning.search import SCHEDULER, Ground, Search
from p2p.planning.stage import Stage, Step
from p2p.planning.throughput import Link, Load, Predicted, Speed
from p2p.shards.plan import Split, check_split, good_cuts, layers_of, least_peak, split_text

MAX_STAGES = 16
# A cut that is only this much faster is not worth any room for the KV cache.
_NEGLIGIBLE = 1.005
# With so few there is time to try every place for an edge, not only the next.
_FEW_STAGES = 3


@dataclass(frozen=True)
class Deployment:
    model: Model
    devices: Sequence[Device]
    link: Link
    load: Load
    int8: bool = False
    max_running: int | None = None


@dataclass(frozen=True)
class Estimate:
    split: Split
    stages: Sequence[Stage]
    kv_tokens: int  # in requests of the load's length
    at_once: int  # requests
    speed: Speed | None  # None if not even one request fits


def estimate(deployment: Deployment, split: Split) -> Estimate:
    model, devices, load = deployment.model, deployment.devices, deployment.load
    if len(split) != len(devices):
        raise P2PError(
            f"the split {split_text(split)} is for {len(split)} stages, not {len(devices)}."
        )
    check_split(split, model.config)
    stages = [Stage(model, device, layers_of(split, n)) for n, device in enumerate(devices)]
    room = max(0, min(stage.kv_room / max(1, stage.kv_bytes(load.length)) for stage in stages))
    at_once = min(load.requests, math.floor(room), deployment.max_running or load.requests)
    token_bytes = model.activation_bytes(deployment.int8)
    ring = Predicted([stage.seconds for stage in stages], deployment.link, token_bytes, load)
    speed = ring.speed(at_once) if at_once else None
    return Estimate(split, stages, int(room * load.length), at_once, speed)


def best_estimate(deployment: Deployment) -> Estimate:
    """Start from the cuts that even out memory and time, and move an edge while that pays."""
    at = cache(lambda split: estimate(deployment, split))

    def rate(split: Split) -> float:
        speed = at(split).speed
        return speed.tokens_per_s if speed else 0.0

    roomiest = _even_cut(deployment, _fullness(deployment.load))
    best = max(roomiest, _even_cut(deployment, _busyness(deployment)), key=rate)
    while True:
        better = max([best, *_neighbours(best, deployment.model)], key=rate)
        if rate(better) <= rate(best) * _NEGLIGIBLE:
            return at(best if rate(best) > rate(roomiest) * _NEGLIGIBLE else roomiest)
        best = better


def as_a_pool(deployment: Deployment) -> tuple[Deployment, Split | None, list[Device]]:
    """The devices that a pool's planner uses, in its order; its cut; and the spares."""
    devices, link, load = deployment.devices, deployment.link, deployment.load
    apart = 1 - np.eye(len(devices) + 1)
    apart[0, SCHEDULER] = apart[SCHEDULER, 0] = 0  # The first device is the leader's.
    ground = Ground(devices, apart * link.rtt_s / 2, np.full(apart.shape, link.bits_per_s / 8))
    at_once = replace(load, requests=min(load.requests, deployment.max_running or load.requests))
    if not (route := Search(deployment.model, at_once, load.length, deployment.int8).best(ground)):
        return deployment, None, []
    used = [number for number, _ in route]
    spares = [device for number, device in enumerate(devices) if number not in used]
    split = tuple(len(layers) for _, layers in route)
    return replace(deployment, devices=[devices[number] for number in used]), split, spares


def _fullness(load: Load) -> Callable[[Stage], float]:
    def fullness(stage: Stage) -> float:
        """The share of its room that a request takes; with no room, more than any share."""
        room = stage.kv_room
        return stage.kv_bytes(load.length) / room if room >= 1 else 1e15 - room

    return fullness


def _busyness(deployment: Deployment) -> Callable[[Stage], float]:
    load = deployment.load
    each = min(load.requests, deployment.max_running or load.requests) / len(deployment.devices)
    prefill = each * load.prompt_tokens / load.output_tokens
    step = Step(each, load.prompt_tokens + load.output_tokens / 2, prefill, load.prompt_tokens)
    return lambda stage: sum(stage.seconds(step).values())


def _even_cut(deployment: Deployment, measure: Callable[[Stage], float]) -> Split:
    model, devices = deployment.model, deployment.devices
    measured = cache(lambda device, layers: measure(Stage(model, device, layers)))
    return least_peak(
        model.config,
        [1] * len(devices),
        lambda rank, layers: measured(devices[rank], layers),
    )


def _neighbours(split: Split, model: Model) -> Iterator[Split]:
    """Each edge between two stages, moved to another place where a cut may fall."""
    edges, places = [0, *accumulate(split)], good_cuts(model.config, len(split))
    reach = len(places) if len(split) <= _FEW_STAGES else 1
    for n in range(1, len(split)):
        at = places.index(edges[n])
        for place in places[max(0, at - reach) : at + reach + 1]:
            moved = [range(*pair) for pair in pairwise([*edges[:n], place, *edges[n + 1 :]])]
            if all(moved):
                yield tuple(map(len, moved))
