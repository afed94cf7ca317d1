"""Places a model on a pool's members, by what they have measured and what they hold already."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache
from itertools import pairwise

import numpy as np

from p2p.planning.devices import PRESETS, Device, Overheads, measured
from p2p.planning.model import Model
from p2p.planning.search import Ground, Route, Search, short_tour
from p2p.planning.stage import CPU_CACHE_BYTES, Stage, Step
from p2p.planning.throughput import Load
from p2p.protocol import messages
from p2p.protocol.messages import Stages, holds
from p2p.protocol.pool_messages import Catalog, Hold, Pace, Path, Presence
from p2p.protocol.pool_targets import Members
from p2p.protocol.standing import Member
from p2p.shards.files import size_text

USUAL_TOKENS = 256  # of a prompt, and of an answer
_UNMEASURED_BYTES_PER_S = 12.5e6
# What a new plan costs besides its downloads, and the trips over which it is to be paid back.
_LOAD_S, _UNLOAD_S, _TRIPS = 10, 5, 100

Seat = tuple[str, int]  # a member, and one of its devices


class PoolPlacer:
    def __init__(self, model: Model, catalog: Catalog, leader: str, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self._model, self._catalog, self._leader = model, catalog, leader
        # Whether only the leader may hold the first and last layers, and has one device for both.
        self.keeps_ends = self.is_halved = False
        self.lengths = USUAL_TOKENS, USUAL_TOKENS  # of the prompts and answers to plan for
        self._searches = cache(self._new_search)

    def best(self, members: Members, requests: int) -> Stages | None:
        seats, ground = self._ground(members)
        return self._stages(members, seats, self._search(requests).best(ground))

    def repair(self, members: Members, former: Stages) -> Stages | None:
        """The plan that is soonest reached: survivors keep their order, and spares fill in."""
        search, (seats, ground) = self._search(), self._ground(members)
        places = [(stage.node, stage.device) for stage in former]
        spares = short_tour(ground, (n for n, seat in enumerate(seats) if seat not in places))
        gaps = [place for place, seat in enumerate(places) if seat not in seats] or [len(places)]
        order: list[int] = []
        for place, seat in enumerate([*places, None]):
            order += [seats.index(seat)] if seat in seats else []
            order += spares[gaps.index(place) :: len(gaps)] if place in gaps else []
        order, costs = ground.in_order(order), {}
        for number, (node, device) in enumerate(seats):
            seconds = self._moving_s(members, node, device)
            seconds += _TRIPS * search.seconds(ground.devices[number], 1)
            costs[number] = np.where(search.allowed(ground, number), seconds, np.inf)
        route = search.cheapest(order, costs, _TRIPS * search.hops_s(ground, 1)) if order else None
        return self._stages(members, seats, route) or self.best(members, 1)

    def swap(self, members: Members, stages: Stages, requests: int) -> Stages | None:
        """The fastest plan in which one spare device takes one stage, and nothing else changes."""
        search, (seats, ground) = self._search(requests), self._ground(members)
        route = tuple((seats.index((node, h.device)), h.layers) for node, h in holds(stages))
        routes = [
            (*route[:place], (spare, layers), *route[place + 1 :])
            for spare in set(range(len(seats))) - {number for number, _ in route}
            for allowed in [search.allowed(ground, spare)]
            for place, (_, layers) in enumerate(route)
            if allowed[search.cell(layers)]
        ]
        best = max(routes, key=lambda each: search.rate(ground, each), default=None)
        return self._stages(members, seats, best)

    def fitted(self, members: Members, stages: Stages) -> Stages | None:
        """The same placement, if these members can still run it."""
        nodes = [stage.node for stage in stages]
        if self.keeps_ends and not nodes[0] == nodes[-1] == self._leader:
            return None
        for node, hold in holds(stages):
            if node not in members or hold.device >= len(_presence(members[node]).machines or ()):
                return None
            device = _device(members[node], hold.device)
            stage = Stage(self._model, device, hold.layers)
            if stage.kv_room < stage.kv_bytes(self.max_model_len):
                return None
        if any(self._path(members, *hop).rtt_s is None for hop in pairwise(nodes)):
            return None
        seats = [(stage.node, stage.device) for stage in stages]
        route = tuple(enumerate(hold.layers for _, hold in holds(stages)))
        return self._stages(members, seats, route)

    def rate(self, members: Members, stages: Stages, requests: int) -> float:
        seats, ground = self._ground({stage.node: members[stage.node] for stage in stages})
        route = tuple((seats.index((node, h.device)), h.layers) for node, h in holds(stages))
        return self._search(requests).rate(ground, route)

    def lack(self, members: Members) -> str:
        search, (seats, ground) = self._search(), self._ground(members)
        count, plain = len(self._model.layers), PRESETS["h100"]

        def needs(layers: range) -> float:
            return Stage(self._model, plain, layers).weight_bytes + search.kv_need(plain, layers)

        def reach(tables: list[np.ndarray]) -> int:
            """The layers that these devices take between them, the roomiest first."""
            edge = 0
            roomiest = sorted(range(len(tables)), key=lambda number: -tables[number].sum())
            for number in ground.in_order(roomiest):
                edge = max([edge, *np.flatnonzero(tables[number][edge])])
            return int(search.edges[edge])

        in_memory = [search.fits(device) for device in ground.devices]
        on_disk = [search.allowed(ground, number) for number in range(len(seats))]
        if reach(on_disk) == count:
            return (
                "There is memory enough, but the members that have it cannot reach each other. "
                "Use a relay (IROH_RELAY), or forward a port and --advertise it."
            )
        whole = size_text(needs(range(count)))
        text = (
            f"Waiting for {size_text(needs(range(reach(on_disk), count)))} more memory. The model "
            f"needs {whole} with a request of {self.max_model_len:,} tokens (--max-model-len)."
        )
        largest = max(needs(range(*pair)) for pair in pairwise(search.edges.tolist()))
        if seats and max(Stage(self._model, d, range(0)).room for d in ground.devices) < largest:
            text += f" No member offers the {size_text(largest)} of its largest layer."
        if self._model.needs_a_gpu:
            text += " It runs only on GPUs."
        short = {seats[n][0] for n, fits in enumerate(in_memory) if (fits != on_disk[n]).any()}
        for node in sorted(short):
            disk = size_text(_presence(members[node]).disk_bytes)
            text += f" {members[node].name} has only {disk} of disk for weights (--cache-size)."
        return text

    def cannot_keep_ends(self, members: Members) -> str | None:
        """Why no number of members would make a plan possible, if that is so."""
        own = members.get(self._leader)
        if not (self.keeps_ends and own and own.presence and own.presence.machines is not None):
            return None
        seats, ground = self._ground({self._leader: own})
        tables = [self._search().allowed(ground, number) for number in ground.ends]
        if tables and (tables[0][0, -1] or (tables[0][0].any() and tables[1][:, -1].any())):
            return None
        cause = "has too little memory or disk" if seats else "has no GPU"
        return (
            f"the leader {cause} for the model's first and last layers. Lower --max-model-len, "
            "or pass --share-text to let members hold them, and so read every request."
        )

    def fits_beside(self, member: Member, running: Hold, new: Hold) -> bool:
        """On a CPU a KV cache takes memory only once it is used."""
        device = _device(member, new.device)
        weights = sum(Stage(self._model, device, h.layers).weight_bytes for h in (running, new))
        return device.is_cpu and weights + running.kv_bytes <= (device.offered_bytes or 0)

    def slowness(self, members: Members, stages: Stages, pace: Pace) -> list[float]:
        """What is wrong with the prediction for every stage is no stage's fault."""
        step = Step(pace.sampled, pace.context, pace.tokens - pace.sampled, self.lengths[0])
        ratios = []
        for (node, hold), busy_s in zip(holds(stages), pace.busy_s, strict=True):
            stage = Stage(self._model, _device(members[node], hold.device), hold.layers)
            ratios.append(busy_s / sum(stage.seconds(step).values()))
        return [ratio / (max(1, min(ratios)) if len(ratios) > 1 else 1) for ratio in ratios]

    def stock(self, stages: Stages) -> tuple[int, ...]:
        """The parts of the stages that could be lost, the largest first."""
        catalog = self._catalog
        lists = [catalog.parts_for(hold.layers) for n, hold in holds(stages) if n != self._leader]
        lists.sort(key=lambda parts: -sum(catalog.parts[number].size for number in parts))
        return tuple(dict.fromkeys(number for parts in lists for number in parts))

    def _search(self, requests: int = 1) -> Search:
        return self._searches(requests, self.max_model_len)

    def _new_search(self, requests: int, length: int) -> Search:
        share = min(1, length / sum(self.lengths))
        load = Load(requests, *(max(1, int(share * tokens)) for tokens in self.lengths))
        int8 = self._catalog.activations == "int8"
        return Search(self._model, load, length, int8)

    def _ground(self, members: Members) -> tuple[list[Seat], Ground]:
        seats = [
            (node, number)
            for node, member in members.items()
            for number, machine in enumerate(_presence(member).machines or ())
            if not (machine.is_cpu and self._model.needs_a_gpu)
        ]
        nodes = [*(node for node, _ in seats), self._leader]
        paths = [[self._path(members, one, other) for other in nodes] for one in nodes]
        delay_s = [[math.inf if p.rtt_s is None else p.rtt_s / 2 for p in row] for row in paths]
        rates = [[path.bytes_per_s or _UNMEASURED_BYTES_PER_S for path in row] for row in paths]
        stored, barred = self._bytes_of(range(len(self._catalog.parts))), {}
        for number, (node, _) in enumerate(seats):
            presence = _presence(members[node])
            barred[number] = stored > presence.disk_bytes / len(presence.machines or [0])
            if self.keeps_ends and node != self._leader:
                barred[number][0] = barred[number][:, -1] = True
        devices = [_device(members[node], number) for node, number in seats]
        own = [n for n, (node, _) in enumerate(seats) if self.keeps_ends and node == self._leader]
        ends = (*own[:1], *own[-1:]), self.is_halved
        return seats, Ground(devices, np.array(delay_s), np.array(rates), barred, *ends)

    def _path(self, members: Members, sender: str, receiver: str) -> Path:
        """A member calls the leader, and the stage after it. A path's rate is known at its end."""
        if sender == receiver:
            return Path(0, 1e11)

        def seen(by: str, of: str) -> Path | None:
            return _presence(members[by]).paths.get(of) if by in members else None

        there, back = seen(sender, receiver), seen(receiver, sender)
        rate = (back and back.bytes_per_s) or (there and there.bytes_per_s) or None
        if self._leader not in (sender, receiver) and there:
            return Path(there.rtt_s, rate)
        legs = (seen(node, self._leader) for node in (sender, receiver) if node != self._leader)
        return Path(sum(leg.rtt_s or 0 for leg in legs if leg), rate)

    def _bytes_of(self, numbers: Sequence[int]) -> np.ndarray:
        """Of these parts, by a stage's first and last edge."""
        by_layer, everywhere = np.zeros(len(self._model.layers) + 1), 0
        for part in map(self._catalog.parts.__getitem__, numbers):
            everywhere += part.size * (not part.layers)
            for layer in part.layers:
                by_layer[layer + 1] += part.size
        return self._search().spans(by_layer.cumsum()) + everywhere

    def _moving_s(self, members: Members, node: str, device: int) -> np.ndarray:
        presence = _presence(members[node])
        missing = [n for n in range(len(self._catalog.parts)) if n not in presence.parts]
        rates = [path.bytes_per_s for path in presence.paths.values() if path.bytes_per_s]
        running = [hold for hold in presence.running if hold.device == device]
        seconds = self._bytes_of(missing) / min(
            max(rates, default=math.inf), _UNMEASURED_BYTES_PER_S
        )
        seconds += _LOAD_S + _UNLOAD_S * bool(running)
        for hold in running:
            if hold.start < hold.stop <= len(self._model.layers):
                seconds[self._search().cell(hold.layers)] = 0
        return seconds

    def _stages(self, members: Members, seats: list[Seat], route: Route | None) -> Stages | None:
        stages = []
        for number, layers in route or ():
            node, index = seats[number]
            device = _device(members[node], index, believed=1)
            room = self._search().kv_room(device, layers)
            if device.is_cpu:
                room = min(room, max(CPU_CACHE_BYTES, 2 * self._search().kv_need(device, layers)))
            stages.append(messages.Stage(node, len(layers), False, index, max(int(room), 1)))
        return tuple(stages) or None


def _presence(member: Member) -> Presence:
    assert member.presence is not None
    return member.presence


def _device(member: Member, number: int, believed: float | None = None) -> Device:
    device = measured((_presence(member).machines or ())[number])
    share, times = believed or member.believed, member.slowdowns.get(number, 1)
    return replace(
        device,
        memory_bytes=device.memory_bytes * share,
        offered_bytes=(device.offered_bytes or 0) * share,
        bytes_per_s=device.bytes_per_s / times,
        flops=device.flops / times,
        flops_8_bit=device.flops_8_bit / times,
        attention_flops=device.attention_flops / times,
        overheads=Overheads(*(seconds * times for seconds in astuple(device.overheads))),
    )
