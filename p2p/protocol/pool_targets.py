"""Which placement a pool's leader aims for: the one that it has, a repair, or a faster. No I/O."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

from p2p.protocol.messages import Stages, holds
from p2p.protocol.pool_messages import Hold, Pace
from p2p.protocol.standing import Member

CLEARLY_FASTER = 1.2
WORTH_A_PAUSE = 1.5  # for a server in use, if members must unload before they can load
IDLE_S = 60
_LOOK_EVERY_S = 5  # for a faster plan
_LOAD_MEMORY = 30  # reports from the scheduler

Members = Mapping[str, Member]
Choice = tuple[Stages | None, str]  # with the reason, if it is a new one


class Placer(Protocol):
    """`p2p.planning.pool`, which knows the model. Members are by id."""

    max_model_len: int

    def best(self, members: Members, requests: int) -> Stages | None: ...
    def repair(self, members: Members, former: Stages) -> Stages | None: ...
    def swap(self, members: Members, stages: Stages, requests: int) -> Stages | None: ...
    def fitted(self, members: Members, stages: Stages) -> Stages | None: ...
    def rate(self, members: Members, stages: Stages, requests: int) -> float: ...
    def lack(self, members: Members) -> str: ...
    def fits_beside(self, member: Member, running: Hold, new: Hold) -> bool: ...
    def slowness(self, members: Members, stages: Stages, pace: Pace) -> list[float]: ...
    def stock(self, stages: Stages) -> tuple[int, ...]: ...


class Situation(NamedTuple):
    now_s: float
    members: Members
    usable: Members
    former: Stages  # of the latest plan, void or not
    target: Stages | None
    is_planned: bool  # whether that plan holds
    is_ready: bool  # and runs
    may_repair: bool


class Targets:
    def __init__(self, placer: Placer, requests: int, is_a_server: bool) -> None:
        self._placer, self._is_a_server = placer, is_a_server
        self._load = math.log(requests)
        self._looked_at = self._busy_at = -math.inf
        self._searched: dict[str, tuple[object, Stages | None]] = {}

    def note(self, pace: Pace, now_s: float) -> None:
        self._load += (math.log(max(pace.requests, 1)) - self._load) / _LOAD_MEMORY
        self._busy_at = now_s

    def choose(self, now: Situation) -> Choice:
        placer, former, usable = self._placer, now.former, now.usable
        standing = placer.fitted(usable, former) if former else None
        pending = placer.fitted(usable, now.target) if now.target else None
        if not now.is_ready:
            self._looked_at = now.now_s
        if standing and now.is_planned and pending not in (None, standing):
            return pending, ""
        if standing:
            is_due = now.is_ready and now.now_s - self._looked_at >= _LOOK_EVERY_S
            return self._faster(now, standing) if is_due else (standing, "")
        if pending and not former:
            return self._faster(now, pending)
        for name, members in (("steady", _steady(now, former)), ("usable", usable)):
            if not former and (found := self._search(name, members, placer.best, self._requests)):
                return found, f"the fastest for {self._load_text} that fits"
            if (
                former
                and now.may_repair
                and (found := self._search(name, members, placer.repair, former))
            ):
                lost = {stage.node for stage in former} - usable.keys()
                names = " and ".join(each.name for n, each in now.members.items() if n in lost)
                return found, f"the least to move without {names or 'the last plan'}"
        return None, ""

    def can_load(self, member: Member, hold: Hold, running: list[Hold]) -> bool:
        """Without ending any of the workers that run."""
        rivals = (each for each in running if each.device == hold.device and each != hold)
        return all(self._placer.fits_beside(member, each, hold) for each in rivals)

    @property
    def _requests(self) -> int:
        """The load to plan for, in steps of four so that the plan does not follow every change."""
        return int(4 ** round(self._load / math.log(4)))

    @property
    def _load_text(self) -> str:
        return "one request" if self._requests == 1 else f"{self._requests} requests at once"

    def _faster(self, now: Situation, stages: Stages) -> Choice:
        self._looked_at = now.now_s
        placer, steady = self._placer, _steady(now, stages)
        rate = partial(placer.rate, steady, requests=self._requests)

        def gain(other: Stages | None) -> float:
            return rate(other) / rate(stages) if other and other != stages else 1

        best, least = self._search("faster", steady, placer.best, self._requests), CLEARLY_FASTER
        if best and gain(best) >= least and self._pauses(now, best):
            swap = self._search("swap", steady, placer.swap, stages, self._requests)
            if gain(swap) >= least:
                best = swap
            elif self._is_a_server and now.now_s - self._busy_at < IDLE_S:
                least = WORTH_A_PAUSE
        if gain(best) < least:
            return stages, ""
        return best, f"about {gain(best):.1f} times as fast for {self._load_text}"

    def _pauses(self, now: Situation, stages: Stages) -> bool:
        running = holds(now.former)
        return not all(
            self.can_load(now.usable[node], hold, [own for at, own in running if at == node])
            for node, hold in holds(stages)
        )

    def _search(
        self, name: str, members: Members, find: Callable[..., Stages | None], *given: object
    ) -> Stages | None:
        """A search takes long, so it is repeated only when what it was given has changed."""
        inputs = [find, given, self._placer.max_model_len]
        for node, each in members.items():
            presence = each.presence
            assert presence is not None
            paths = {other: path.rtt_s for other, path in presence.paths.items()}
            inputs += [node, presence.machines, paths, each.believed, dict(each.slowdowns)]
            inputs.append(round(10 * math.log1p(presence.disk_bytes)))
        if name not in self._searched or self._searched[name][0] != inputs:
            self._searched[name] = inputs, find(members, *given)
        return self._searched[name][1]


def _steady(now: Situation, stages: Stages) -> Members:
    used = {stage.node for stage in stages}
    return {n: each for n, each in now.usable.items() if n in used or each.is_trusted(now.now_s)}
