"""Which window of a request's tree to send next, and whether it is worth the ring's time."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from p2p.planning.cost import CostModel
from p2p.planning.drafting import MIN_GAIN
from p2p.planning.tree import Node, Tree, Window

# Each request's own step takes one place on the ring. Overlap needs most of a second one.
_SPARE_PLACE = 0.4


class WindowCosts(NamedTuple):
    """By a window's length, from 0."""

    trip_s: list[float]
    busy_s: list[float]  # of the slowest server

    @classmethod
    def of(cls, ring: CostModel, longest: int) -> "WindowCosts":
        lengths = np.arange(longest + 1)
        serving_s = ring.serving_s(lengths, lengths)
        return cls((ring.latency_s + serving_s.sum(0)).tolist(), serving_s.max(0).tolist())

    @property
    def longest(self) -> int:
        return len(self.trip_s) - 1

    @property
    def places(self) -> float:
        """How many of the smallest steps the ring holds, with none in a queue."""
        return self.trip_s[1] / self.busy_s[1]

    def have_room_for(self, requests: int) -> bool:
        return self.places >= 2 * requests - _SPARE_PLACE


class Overlap(Tree):
    """The scheduler's tree, with the windows in flight."""

    def __init__(self, position: int, token: int, last_position: int) -> None:
        super().__init__(position, token)
        self.last_position = last_position  # whose next token the request can use
        self.in_flight: deque[Window] = deque()

    @property
    def is_stalled(self) -> bool:
        """Whether no window in flight will bring its next token."""
        return not self.root.due

    def choose(self, costs: WindowCosts, requests: int, now: float) -> Window | None:
        """There is always one if it is stalled."""
        if self.is_stalled:
            return self._window(self.root, costs)[1]
        best, best_worth = None, 0.0
        for reach, first in self.reaches(lambda node: node.due):
            assert first.parent is not None
            if first.position > self.last_position:
                continue
            # Unsent, it would leave when its parent is back. Sent, it may be in another's way.
            sooner_s = reach * (first.parent.due - now)
            tokens, window = self._window(first, costs)
            length = window.leaf.position + 1 - window.start
            in_the_way_s = requests * costs.busy_s[length] ** 2 / (2 * costs.trip_s[length])
            if sooner_s * tokens > max(in_the_way_s, best_worth):
                best, best_worth = window, sooner_s * tokens
        return best

    def send(self, window: Window, costs: WindowCosts, now: float) -> int:
        """Returns how many drafts it is the first to carry."""
        path = window.leaf.since(window.start)
        fresh = [n for n in path if not n.due and n.position >= self.root.position]
        for node in fresh:
            node.due = now + costs.trip_s[len(path)]
        self.held = window.leaf
        self.in_flight.append(window)
        return sum(node is not self.root for node in fresh)

    def receive(self, sampled: Sequence[int], learn: Callable[[int, bool], None]) -> list[Node]:
        """The result of the oldest window."""
        gained = self.advance(self.in_flight.popleft(), sampled, learn)
        if self.root.due and not any(window.checks(self.root) for window in self.in_flight):
            # In 16 bits a true token that is run again can lose a near-tie, which ends its window.
            lost = [self.root]
            for node in lost:
                node.due = 0.0
                lost += node.children.values()
        return gained

    def _window(self, first: Node, costs: WindowCosts) -> tuple[float, Window]:
        """Along the likeliest path from `first`, after the tokens it yields if that is true."""
        start = min(self.held.shared_with(first).position + 1, first.position)
        if (length := first.position + 1 - start) > costs.longest:
            return 0.0, Window(start, first.back_to(start + costs.longest - 1))
        best, best_rate = (1.0, Window(start, first)), MIN_GAIN / costs.trip_s[length]
        node, tokens, reach = first, 1.0, 1.0
        while node.children and length < costs.longest and node.position < self.last_position:
            node = max(node.children.values(), key=lambda child: child.chance)
            reach *= node.chance
            tokens, length = tokens + reach, length + 1
            if tokens / costs.trip_s[length] > best_rate:
                best, best_rate = (tokens, Window(start, node)), tokens / costs.trip_s[length]
        return best
