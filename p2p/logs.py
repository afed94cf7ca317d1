"""Progress and warnings, on standard error."""

import logging
import os
import sys
import threading
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger("p2p")

_LOG_PROGRESS_EVERY_S = 30
_DRAW_EVERY_S = 0.25

# tqdm's own lock is shared with forks, and one that is killed while it logs would keep it.
tqdm.set_lock(threading.RLock())
os.register_at_fork(after_in_child=lambda: tqdm.set_lock(threading.RLock()))


class _AboveProgressBars(logging.Handler):
    def __init__(self, rank: int | None) -> None:
        super().__init__()
        self._rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        mark = "warning: " if record.levelno == logging.WARNING else ""
        prefix = "" if self._rank is None else f"[rank {getattr(record, 'rank', self._rank)}] "
        try:
            tqdm.write(f"{prefix}{mark}{self.format(record)}\n", sys.stderr, end="")
        except (OSError, ValueError):
            self.handleError(record)


def configure(level: str | None = None, rank: int | None = None) -> None:
    """`rank` goes in front of each line, since several may share a terminal or a job's log."""
    log.handlers = [_AboveProgressBars(rank)]
    log.propagate = False  # A library may give the root logger a handler of its own.
    log.setLevel((level or "info").upper())


class Progress:
    """A bar on a terminal. In a log file, the same bar as a line now and then.

    `done` were finished earlier, and count for neither the speed nor the time left.
    """

    def __init__(self, total: int, unit: str, done: int = 0) -> None:
        # Answers come in bursts, so only the pace since the start says what time is left.
        self._bar = tqdm(
            total=total, initial=done, unit=unit, smoothing=0, dynamic_ncols=True, disable=None
        )
        self._total, self._unit, self._before = total, unit, done
        self._done, self._tokens, self._note = done, 0, ""
        self._started = self._logged = time.monotonic()
        self._ended = threading.Event()
        self._drawing = threading.Thread(target=self._keep_drawing, daemon=True)

    def add_tokens(self, count: int) -> None:
        self._tokens += count

    def advance(self, note: str = "") -> None:
        self._done, self._note, now = self._done + 1, note, time.monotonic()
        is_due = self._done == self._total or now - self._logged >= _LOG_PROGRESS_EVERY_S
        if self._bar.disable and is_due:
            self._logged = now
            state = (self._done, self._total, now - self._started)
            look = {"ascii": True, "unit": self._unit, "initial": self._before}
            log.info("%s", tqdm.format_meter(*state, **look, postfix=self._postfix()))

    def _postfix(self) -> str:
        rate = self._tokens / max(time.monotonic() - self._started, 1e-9)
        speed = f"{rate:,.{1 if rate < 100 else 0}f} tokens/s" if self._tokens else ""
        return ", ".join(filter(None, (speed, self._note)))

    def _keep_drawing(self) -> None:
        """By the clock, since a long answer or a row of many turns may take minutes."""
        while not self._ended.wait(_DRAW_EVERY_S):
            self._draw()
        self._draw()

    def _draw(self) -> None:
        self._bar.n = self._done
        self._bar.set_postfix_str(self._postfix())

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._drawing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if not self._bar.disable:
            self._drawing.join()
        self._bar.close()
