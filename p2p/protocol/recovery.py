"""The decisions that let a ring go on after a stage is lost."""

from collections.abc import Callable
from typing import Any, TypeVar

from p2p.errors import P2PError
from p2p.protocol.messages import Abort

T = TypeVar("T")


def is_survived(abort: Abort, has_run: bool) -> bool:
    """Whether a stage waits for the ring to form again.

    An error before the ring ever ran is a mistake in how it was started. One after that may be a
    newcomer's, and must not cost the others their weights.
    """
    return abort.kind in ("left", "stopped") or (abort.kind == "failed" and has_run)


class StartOver(P2PError):
    """A new rank 0 wants this stage set up in another way than it is."""


class Recall:
    """What a stage did to start, in order.

    Rank 0 goes through the start-up with every stage each time that the ring forms. A stage that
    has done the same before answers from memory, and so keeps its weights.
    """

    def __init__(self) -> None:
        self._done: list[tuple[object, Any]] = []
        self._next = 0

    def rewind(self) -> None:
        self._next = 0

    def once(self, order: object, work: Callable[[], T]) -> T:
        if self._next == len(self._done):
            self._done.append((order, work()))
        earlier, outcome = self._done[self._next]
        if earlier != order:
            raise StartOver("the new rank 0 has other settings, or another size of KV cache")
        self._next += 1
        result: T = outcome
        return result


class Progress:
    """Counts of work, for another thread to watch. Each count has one writer at a time."""

    def __init__(self) -> None:
        self.begun = self.ended = 0
        self.is_loading = True
        self.busy_s = 0.0  # with one stage, which has no ring to time it
        self.blamed_at = 0  # steps answered, when a request was last found to have ended a stage


class Stall:
    """How long a count has stood still, in ticks, so that time spent suspended is not counted."""

    def __init__(self) -> None:
        self._seen: object = None
        self._still_s = 0.0

    def tick(self, count: object, is_due: bool, tick_s: float) -> float:
        self._still_s = self._still_s + tick_s if is_due and count == self._seen else 0.0
        self._seen = count
        return self._still_s
