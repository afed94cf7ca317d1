"""Ctrl-C and SIGTERM at rank 0: running requests may finish first."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_S = 0.5  # a launcher may pass on a signal that its whole group also got
_LOOK_S = 0.05


class Drain:
    """Inside it, a first signal only sets `signal`.

    KeyboardInterrupt follows on a second, after `timeout_s`, or once the ring cannot go on.
    """

    def __init__(
        self,
        timeout_s: float,
        can_go_on: Callable[[], bool],
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        self.signal: int | None = None
        self._timeout_s, self._can_go_on, self._on_start = timeout_s, can_go_on, on_start
        self._started_at = 0.0
        self._is_over = self._left = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        self._left = True
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _frame: object) -> None:
        if self.signal is None:
            self.signal, self._started_at = number, time.monotonic()
            threading.Thread(target=self._wait, daemon=True).start()
        elif self._is_over or time.monotonic() - self._started_at > _ECHO_S:
            raise KeyboardInterrupt(self.signal)

    def _wait(self) -> None:
        if self._timeout_s and self._can_go_on():
            log.info(
                "finishing the running requests, for %g s at most. Ctrl-C again stops now.",
                self._timeout_s,
            )
            self._on_start()
        while time.monotonic() - self._started_at < self._timeout_s and self._can_go_on():
            if self._left:
                return
            time.sleep(_LOOK_S)
        self._is_over = True
        if not self._left:
            signal.pthread_kill(threading.main_thread().ident or 0, self.signal or signal.SIGINT)
