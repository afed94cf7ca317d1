"""A part's progress, as a small file that its worker replaces every few seconds.

Whoever reports on a run reads these and never the results.
"""

from pathlib import Path
from typing import Literal

import msgspec

from p2p import files

VERSION = 1
MAX_CAUSES = 20

# A killed worker leaves `starting` or `running`. Only SLURM can say whether it still lives.
State = Literal["starting", "running", "stopped", "crashed", "done"]


class Cause(msgspec.Struct):
    """Rows that failed in one way."""

    rows: int
    example: str


class Progress(msgspec.Struct, kw_only=True):
    """Counts are of the whole part, over all attempts."""

    version: int = VERSION
    state: State = "starting"
    error: str | None = None  # why it crashed
    rows: int | None = None
    rows_digest: str = ""  # of the whole input's rows, as they were when these counts were made
    succeeded: int = 0
    failed: int = 0
    cut_off: int = 0  # succeeded, but ended at the length limit
    causes: dict[str, Cause] = {}  # at most MAX_CAUSES
    prompt_tokens: int = 0
    completion_tokens: int = 0
    working_s: float = 0  # spent sending requests
    starting_s: float = 0  # the latest wait for the server
    idle_attempts: int = 0  # in a row, that a signal stopped before they finished a row
    rows_per_s: float = 0  # lately
    completion_tokens_per_s: float = 0
    # (Unix time, rows finished, completion tokens), thinned to at most 200.
    history: list[tuple[float, int, int]] = []


def write(path: Path, progress: Progress) -> None:
    files.write_record(path, progress)


def read(path: Path) -> Progress | None:
    """None if no worker has started."""
    return files.read_record(path, Progress, VERSION)
