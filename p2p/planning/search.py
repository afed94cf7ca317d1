"""Which devices of a pool to use, in what order, and where to cut the model between them.

Devices are put in the order of a short tour. For such an order, dynamic programming finds the
cheapest way through the layers, which may pass any device by. The cost model judges what it finds.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, permutations
from typing import Any, NamedTuple

import numpy as np

from p2p.planning import cost
from p2p.planning.devices import Device
from p2p.planning.fitted import Fitted
from p2p.planning.model import Model
from p2p.planning.pacing import max_depth
from p2p.planning.stage import Stage, Step
from p2p.planning.throughput import HOP_S, WIRE_FACTOR, Load
from p2p.shards.plan import good_cuts, stateless_layers

SCHEDULER = -1  # its place in a Ground's tables
# vLLM rounds a request's KV cache up to blocks, and a sliding window keeps what is in flight too.
_SPARE_TOKENS, _IN_FLIGHT_TOKENS = 64, 8192
_EVERY_ORDER = 4  # devices, up to which all orders are tried
_TIGHTER = 0.8  # each limit on a stage's time, against the slowest stage of the last way found
_NEGLIGIBLE = 1.005
_FAR_S = 10.0

Route = tuple[tuple[int, range], ...]  # each stage's device, and its layers


@dataclass(frozen=True)
class Ground:
    """The tables go from a row to a column. Their last entries are the scheduler's."""

    devices: Sequence[Device]
    delay_s: np.ndarray  # one way; infinite where there is no path
    bytes_per_s: np.ndarray
    # By device, a table by first and last edge of the stages that it cannot take.
    barred: dict[int, np.ndarray] = field(default_factory=dict)
    ends: tuple[int, ...] = ()  # the devices that come first and last in any order
    are_ends_one: bool = False  # whether those are halves of one device, and take turns

    def sharers(self, number: int) -> int:
        return 1 + (self.are_ends_one and number in self.ends)

    def in_order(self, numbers: Sequence[int]) -> list[int]:
        first, last = self.ends or (None, None)
        return sorted(numbers, key=lambda number: (number == last) - (number == first))


class _Sums(NamedTuple):
    """A device's figures, summed over the layers up to each."""

    weight_bytes: np.ndarray
    longest_kv_bytes: np.ndarray
    usual_kv_bytes: np.ndarray
    fixed_s: np.ndarray
    token_s: np.ndarray
    base: tuple[float, float]  # what any stage takes besides, for a step and for a token


class Search:
    def __init__(self, model: Model, load: Load, max_length: int, int8: bool = False) -> None:
        """Every stage must have room for one request of `max_length`."""
        self.model, self.load, self.max_length = model, load, max_length
        self.edges = np.array([0, *good_cuts(model.config), len(model.layers)])
        self._token_bytes = model.activation_bytes(int8) * WIRE_FACTOR
        stateless = stateless_layers(model.config)
        kept = np.cumsum([0, *(n not in stateless for n in range(len(model.layers)))])
        self._is_legal = self.spans(kept) > 0
        first = {layer: number for number, layer in reversed(list(enumerate(model.layers)))}
        self._kinds = [first[layer] for layer in model.layers]
        self._sums = cache(self._sums_of)

    def spans(self, sums: np.ndarray) -> np.ndarray:
        """By a stage's first and last edge, what its layers add up to."""
        at_edges = sums[self.edges]
        return np.asarray(at_edges[None, :] - at_edges[:, None])

    def kv_room(self, device: Device, layers: range) -> float:
        return Stage(self.model, device, layers).kv_room

    def kv_need(self, device: Device, layers: range) -> float:
        sums = self._sums(device).longest_kv_bytes
        return float(sums[layers.stop] - sums[layers.start])

    def fits(self, device: Device, requests: float = 0) -> np.ndarray:
        """By first and last edge: whether it also has room for so many of the load's requests."""
        sums = self._sums(device)
        kv_bytes = np.maximum(
            self.spans(sums.longest_kv_bytes), requests * self.spans(sums.usual_kv_bytes)
        )
        weights = self.spans(sums.weight_bytes)
        weights[0, -1] -= self.model.head.size * self.model.is_tied
        return self._is_legal & (weights + kv_bytes <= self._room(device))

    def seconds(self, device: Device, tokens: float) -> np.ndarray:
        """By first and last edge, for a step that samples so many."""
        sums = self._sums(device)
        own_s = self.spans(sums.fixed_s + tokens * sums.token_s)
        return own_s + sums.base[0] + tokens * sums.base[1]

    def rate(self, ground: Ground, route: Route) -> float:
        """Tokens a second under the load."""
        servers: list[Any] = []
        at_once = float(self.load.requests)
        for number, layers in route:
            sums, ends = self._sums(ground.devices[number]), [layers.start, layers.stop]
            weights, _, kv_bytes, fixed_s, token_s = (np.diff(each[ends])[0] for each in sums[:-1])
            at_once = min(
                at_once, (self._room(ground.devices[number]) - weights) / max(kv_bytes, 1)
            )
            servers.append((fixed_s + sums.base[0], token_s + sums.base[1], 0))
        order = [number for number, _ in route]
        if ground.are_ends_one and len(route) > 1:
            servers[0] = np.add(servers[0], servers.pop())
        sent_bytes = self._token_bytes * (1 + self._prompt_share)
        servers += [(0, sent_bytes / ground.bytes_per_s[hop], 0) for hop in pairwise(order)]
        latency_s = sum(
            ground.delay_s[hop] + HOP_S for hop in pairwise([SCHEDULER, *order, SCHEDULER])
        )
        requests = max(1, int(at_once))
        depths = np.arange(1, min(requests, max_depth(2)) + 1)
        ring = Fitted(np.array(servers), latency_s, slice(0))
        return requests / float(ring.round_s(depths, cost.Load(requests)).min())

    def best(self, ground: Ground) -> Route | None:
        """The fastest under the load. Of those that are as good, the one with the fewest stages.

        Then the most even: where a link is the limit, its rate is the least sure of the figures.
        """
        rate = cache(lambda route: self.rate(ground, route))
        seconds = cache(lambda number: self.seconds(ground.devices[number], self._step_tokens))

        def slowest_s(route: Route) -> float:
            return max(seconds(n)[self.cell(ls)] * ground.sharers(n) for n, ls in route)

        def pick(routes: Iterable[Route]) -> Route | None:
            routes = sorted(routes, key=lambda route: (len(route), slowest_s(route)))
            top = max(map(rate, routes), default=0)
            return next((each for each in routes if rate(each) * _NEGLIGIBLE >= top), None)

        everyone = range(len(ground.devices))
        if (found := pick(self._candidates(ground, everyone))) is None:
            return None
        if len(found) < len(everyone) > _EVERY_ORDER:
            used = [number for number, _ in found]
            found = pick([found, *self._candidates(ground, used)]) or found
        while len(found) <= 2 * _EVERY_ORDER:
            better = max([found, *self._neighbours(ground, found)], key=rate)
            if rate(better) <= rate(found) * _NEGLIGIBLE:
                break
            found = better
        return found

    def cheapest(
        self, order: Sequence[int], costs: dict[int, np.ndarray], hops: np.ndarray
    ) -> Route | None:
        """Through some of these devices, in this order. `costs` are by first and last edge."""
        count, every = len(self.edges), np.arange(len(self.edges))
        done = np.full((len(order), count), np.inf)  # by the device that it ends on, and the edge
        starts, before = np.zeros((2, len(order), count), int)
        for place, number in enumerate(order):
            entry, came = np.full(count, np.inf), np.zeros(count, int)
            if place:
                arriving = done[:place] + hops[list(order[:place]), number][:, None]
                came = arriving.argmin(axis=0)
                entry = arriving[came, every]
            entry[0] = hops[SCHEDULER, number]
            total = entry[:, None] + costs[number]
            starts[place] = total.argmin(axis=0)
            done[place], before[place] = total[starts[place], every], came[starts[place]]
        home = done[:, -1] + hops[list(order), SCHEDULER]
        if not np.isfinite(home).any():
            return None
        route, place, stop = [], int(home.argmin()), count - 1
        while stop:
            start = starts[place, stop]
            route.append((order[place], range(self.edges[start], self.edges[stop])))
            place, stop = before[place, stop], start
        return tuple(reversed(route))

    def allowed(self, ground: Ground, number: int, requests: float = 0) -> np.ndarray:
        return self.fits(ground.devices[number], requests) & ~ground.barred.get(number, np.False_)

    def hops_s(self, ground: Ground, tokens: float) -> np.ndarray:
        sending_s = tokens * self._token_bytes / ground.bytes_per_s
        sending_s[SCHEDULER, :] = sending_s[:, SCHEDULER] = 0
        return ground.delay_s + HOP_S + sending_s

    def cell(self, layers: range) -> tuple[int, int]:
        first, last = np.searchsorted(self.edges, [layers.start, layers.stop])
        return int(first), int(last)

    def _candidates(self, ground: Ground, numbers: Sequence[int]) -> Iterator[Route]:
        """The shortest trips, and for many requests those whose slowest stage is ever quicker."""
        requests, tokens = self.load.requests, self._step_tokens
        hops_s = self.hops_s(ground, tokens)
        seconds = {number: self.seconds(ground.devices[number], tokens) for number in numbers}
        busy_s = {number: each * ground.sharers(number) for number, each in seconds.items()}
        orders = list(permutations(numbers)) if len(numbers) <= _EVERY_ORDER else []
        orders = orders or [tour := short_tour(ground, numbers), tour[::-1]]
        orders = list(dict.fromkeys(tuple(ground.in_order(order)) for order in orders))
        fitting = self.max_length / (self.load.length + _SPARE_TOKENS)
        for room in sorted(
            {0, *(n for n in (requests / 4, requests / 2, requests) if n > fitting)}
        ):
            costs = {
                n: np.where(self.allowed(ground, n, room), seconds[n], np.inf) for n in numbers
            }
            while routes := {r for o in orders if (r := self.cheapest(o, costs, hops_s))}:
                yield from routes
                if requests == 1:
                    break
                slowest_s = min(max(busy_s[n][self.cell(ls)] for n, ls in r) for r in routes)
                limit_s = _TIGHTER * slowest_s
                costs = {n: np.where(busy_s[n] <= limit_s, c, np.inf) for n, c in costs.items()}

    def _neighbours(self, ground: Ground, route: Route) -> Iterator[Route]:
        """Each edge between two stages, moved to the next place on either side.

        The two ends also move at once: where both are short of memory, neither gains alone.
        """
        allowed = {number: self.allowed(ground, number) for number, _ in route}
        edges = np.array([0, *(self.cell(layers)[1] for _, layers in route)])
        moves = [way * one for one in np.eye(len(edges), dtype=int)[1:-1] for way in (-1, 1)]
        if ground.ends and len(route) > 2:
            moves += [first + last for first in moves[:2] for last in moves[-2:]]
        for move in moves:
            cells = list(zip(allowed, pairwise(edges + move), strict=True))
            if all(allowed[number][cell] for number, cell in cells):
                yield tuple((number, range(*self.edges[list(cell)])) for number, cell in cells)

    def _room(self, device: Device) -> float:
        return Stage(self.model, device, range(0)).room - self.model.everywhere.size

    @property
    def _step_tokens(self) -> float:
        return max(1.0, self.load.requests / 4)

    @property
    def _prompt_share(self) -> float:
        """Prompt tokens in a step, for each that it samples."""
        load = self.load
        return load.prompt_tokens / load.output_tokens if load.requests > 1 else 0.0

    def _sums_of(self, device: Device) -> _Sums:
        model, load, count = self.model, self.load, len(self.model.layers)
        context = load.prompt_tokens + load.output_tokens / 2
        # A straight line through the sizes of step that such a load runs in.
        few, many = max(1, load.requests / 6), max(2, load.requests / 1.5)
        steps = [Step(n, context, n * self._prompt_share, load.prompt_tokens) for n in (few, many)]

        def figures(layers: range) -> np.ndarray:
            stage = Stage(model, device, layers)
            few_s, many_s = (sum(stage.seconds(step).values()) for step in steps)
            token_s = (many_s - few_s) / (many - few)
            longest = stage.kv_bytes(self.max_length + _SPARE_TOKENS, _IN_FLIGHT_TOKENS)
            return np.array(
                [
                    stage.weight_bytes,
                    longest,
                    stage.kv_bytes(load.length + _SPARE_TOKENS),
                    few_s - few * token_s,
                    token_s,
                ]
            )

        none = figures(range(1, 1))
        of_layer = cache(lambda number: figures(range(number, number + 1)) - none)
        inner = {kind: number for number, kind in enumerate(self._kinds) if 0 < number < count - 1}
        rows = [of_layer(inner[k] if 0 < n < count - 1 else n) for n, k in enumerate(self._kinds)]
        sums = np.cumsum([np.zeros(5), *rows], axis=0).T
        return _Sums(sums[0], sums[1], sums[2], sums[3], sums[4], (none[3], none[4]))


def short_tour(ground: Ground, numbers: Iterable[int]) -> tuple[int, ...]:
    """From the scheduler round these devices: each to the nearest next, then uncrossed."""
    apart = np.minimum(ground.delay_s, ground.delay_s.T).clip(max=_FAR_S).tolist()
    tour, left = [SCHEDULER], list(numbers)
    while left:
        tour.append(min(left, key=apart[tour[-1]].__getitem__))
        left.remove(tour[-1])
    tour.append(SCHEDULER)
    gain = math.inf
    while gain > 1e-6:
        gain = 0
        for i in range(1, len(tour) - 2):
            for j in range(i + 1, len(tour) - 1):
                a, b, c, d = tour[i - 1], tour[i], tour[j], tour[j + 1]
                if (saved := apart[a][b] + apart[c][d] - apart[a][c] - apart[b][d]) > 1e-9:
                    tour[i : j + 1], gain = tour[i : j + 1][::-1], gain + saved
    return tuple(tour[1:-1])
