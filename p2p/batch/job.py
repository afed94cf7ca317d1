"""What one worker is to do. `p2p batch run` makes it from flags, and a run from its config."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from p2p.data.spec import Data


@dataclass(frozen=True)
class Server:
    """With neither `command` nor `base_url`, the worker starts `p2p serve` with `flags`."""

    flags: tuple[str, ...] = ()
    command: str | None = None  # a shell line, run on every node
    base_url: str | None = None
    nodes: int = 1
    health_wait_s: float = 600
    health_interval_s: float = 20  # at most; a worker may look sooner
    log_file: Path | None = None  # None: the worker's standard error

    def flag(self, name: str) -> str | None:
        """The value that `flags` give an option, as `--name` or through `--engine-arg`."""
        spelt = name.replace("-", "[-_]")
        given = re.findall(rf"(?:^--|[ =](?:--)?){spelt}[= ](\S+)", " ".join(self.flags))
        return given[-1] if given else None


@dataclass(frozen=True)
class Limits:
    connections: int | None = None  # None: enough to fill the server
    retries: int = 3
    consecutive_failures: int = 20
    request_timeout_s: float = 3600


@dataclass(frozen=True)
class Tracking:
    """Where Weights & Biases files a worker's run."""

    group: str
    project: str | None = None
    entity: str | None = None


@dataclass(frozen=True)
class Job:
    data: Data
    output_dir: Path
    output_format: Literal["jsonl", "parquet"] = "jsonl"
    server: Server = field(default_factory=Server)
    limits: Limits = field(default_factory=Limits)
    part: int = 0
    parts: int = 1
    replicate: bool = False  # every part runs all rows, with a seed of its own
    retry_failed: bool = False
    progress_file: Path | None = None
    tracking: Tracking | None = None
