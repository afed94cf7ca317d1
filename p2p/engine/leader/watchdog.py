"""Ends a lone stage whose device has hung. On a ring, each node does that for its workers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from p2p.node import exits
from p2p.node.worker import stuck
from p2p.settings import Settings

_TICK_S = 0.5


@dataclass
class Progress:
    """Counts of work, for another thread to watch."""

    begun: int = 0
    ended: int = 0
    busy_s: float = 0.0


@contextmanager
def watching(settings: Settings) -> Iterator[Progress]:
    progress, reaper, is_over = Progress(), exits.Reaper(), threading.Event()

    def watch() -> None:
        still_s, seen = 0.0, 0
        while not is_over.wait(_TICK_S):
            is_still = progress.begun > progress.ended == seen
            still_s, seen = still_s + _TICK_S if is_still else 0.0, progress.ended
            if reason := stuck(settings, False, still_s):
                return reaper.arm(reason, 0)

    def expect_stop(number: int) -> None:
        reason = "rank 0 was interrupted, and its device did not let it stop."
        reaper.arm(reason, 2 * exits.GRACE_S + settings.drain_timeout, 128 + number)

    threading.Thread(target=watch, name="p2p-watchdog", daemon=True).start()
    try:
        with exits.hearing_signals(expect_stop):
            yield progress
    finally:
        is_over.set()
        reaper.stand_down()
