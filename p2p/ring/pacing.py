"""How many steps to keep in flight, and how much work to put in each."""

import math
from collections.abc import Sequence

from p2p.ring.stamps import StageTime

# Every step reads a stage's weights once, so a smaller piece of prompt would waste that.
MIN_PREFILL_TOKENS = 256
# A step more makes all steps smaller and so less efficient: a gap this small is cheaper to keep.
_TOLERATED_GAP = 0.25
_SMOOTHING = 0.2


def max_depth(stages: int) -> int:
    """The ceiling on steps in flight. It sizes buffers, so it is the same on every stage."""
    return max(16, 2 * stages)


class Pacer:
    """Keeps enough steps in flight that the slowest stage always has one to run."""

    def __init__(self, stages: int, fixed_depth: int | None = None) -> None:
        self.stages = stages
        self.fixed_depth = fixed_depth
        self._transit_s = 0.0
        self._busy_s = [0.0] * stages

    def observe(self, trip_s: float, times: Sequence[StageTime]) -> None:
        """Take in one step: its whole trip, and the part of it that each stage saw."""
        transit_s = max(0.0, trip_s - sum(time.held_s for time in times))
        self._transit_s += _SMOOTHING * (transit_s - self._transit_s)
        for stage, time in enumerate(times):
            self._busy_s[stage] += _SMOOTHING * (time.busy_s - self._busy_s[stage])

    @property
    def depth(self) -> int:
        if self.fixed_depth is not None:
            return self.fixed_depth
        slowest_s = max(self._busy_s)
        if slowest_s == 0:
            return self.stages
        needed = math.ceil((sum(self._busy_s) + self._transit_s) / slowest_s - _TOLERATED_GAP)
        return min(max(needed, self.stages), max_depth(self.stages))

    def decodes_per_step(self, running: int) -> int:
        """An equal share of the running requests."""
        return math.ceil(running / self.depth)

    def prefill_per_step(self, budget: int) -> int:
        """Prompts go in pieces, so that the next stage starts on one while this runs another."""
        if self.depth == 1:
            return budget
        return min(budget, max(MIN_PREFILL_TOKENS, budget // (4 * self.depth)))
