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
    """A bar on a terminal. In a log file, the same bar as a line now and then."""

    def __init__(self, total: int, unit: str) -> None:
        self._bar = tqdm(total=total, unit=unit, disable=None)
        self._total, self._unit, self._done = total, unit, 0
        self._started = self._logged = time.monotonic()

    def advance(self, note: str) -> None:
        self._done += 1
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update()
        elif self._done == self._total or now - self._logged >= _LOG_PROGRESS_EVERY_S:
            self._logged = now
            state = (self._done, self._total, now - self._started)
            log.info("%s", tqdm.format_meter(*state, ascii=True, unit=self._unit, postfix=note))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
