"""The signals that ask a worker to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

# How long open requests get. SLURM sends SIGKILL 30 s after SIGTERM, by default.
GRACE_S: dict[int, float] = {signal.SIGUSR1: 30, signal.SIGTERM: 5, signal.SIGINT: 5}
_ECHO_S = 0.5  # a launcher may pass on a signal that its whole group also got


class Stopped(BaseException):
    """Not an Exception, which a user's function or a data loader might catch."""


class Stop:
    """Inside it, a signal only sets `signal`. A second one ends the grace of open requests."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._asked_at = self._deadline = float("inf")
        self._raises = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in GRACE_S}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def check(self) -> None:
        if self.signal:
            raise Stopped

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that a kill could cut short at any point: a signal raises Stopped."""
        self._raises = True
        try:
            self.check()
            yield
        finally:
            self._raises = False

    def _handle(self, number: int, _frame: object) -> None:
        now = time.monotonic()
        self._asked_at = min(self._asked_at, now)
        is_repeat = now - self._asked_at > _ECHO_S
        self._deadline = min(self._deadline, now + (0 if is_repeat else GRACE_S[number]))
        if self.signal in (None, signal.SIGUSR1):  # A cancel after the time limit's warning counts.
            self.signal = number
        if self._raises:
            self._raises = False
            raise Stopped
