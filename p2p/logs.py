"""Progress and warnings, on standard error."""

import logging
import sys

from tqdm import tqdm


class _AboveProgressBars(logging.Handler):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def emit(self, record: logging.LogRecord) -> None:
        mark = "warning: " if record.levelno == logging.WARNING else ""
        try:
            tqdm.write(f"{self._prefix}{mark}{self.format(record)}\n", sys.stderr, end="")
        except (OSError, ValueError):
            self.handleError(record)


def configure(level: str | None = None, rank: int | None = None) -> None:
    """`rank` goes in front of each line, since several may share a terminal or a job's log."""
    log = logging.getLogger("p2p")
    log.handlers = [_AboveProgressBars("" if rank is None else f"[rank {rank}] ")]
    log.setLevel((level or "info").upper())
    log.propagate = False
