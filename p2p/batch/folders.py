"""A run's folder and the output folder of `p2p batch run`, as one thing to report on or export."""

import contextlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from p2p import files, locks
from p2p.batch import output, progress
from p2p.batch.job import Job
from p2p.batch.progress import Progress
from p2p.batch.runs import jobs
from p2p.batch.runs.folder import RECORD_FILE, Run, Setbacks
from p2p.data.results import manifest
from p2p.data.results.layout import Layout
from p2p.data.results.overlap import would_read
from p2p.data.spec import Data
from p2p.errors import P2PError

if TYPE_CHECKING:
    from p2p.data.results.ledger import Ledger

log = logging.getLogger(__name__)

Current = tuple["Ledger", list[Job]]  # the input as it is now, and each part's job
_SAME_FLAGS = "If `p2p batch run` had other input flags, give the same here."
_OWN_FILE = re.compile(r"(rank_\d+_)?(results\.jsonl|metadata\.json)|input(_sampled)?(\..*)?")


class Worker(NamedTuple):
    """Whoever has a part now."""

    id: str
    state: Literal["queued", "running", "ending"]
    where: str


class Size(NamedTuple):
    replicas: int  # parts that are worked on at once
    gpus: int  # of each, if known


class Batch(ABC):
    folder: Path
    parts: range
    scan_file: Path
    is_run: bool

    @abstractmethod
    def progress_file(self, part: int) -> Path: ...

    def progress(self, part: int) -> Progress | None:
        return progress.read(self.progress_file(part))

    @abstractmethod
    def rows(self, part: int) -> int | None:
        """As last recorded."""

    @abstractmethod
    def setbacks(self, part: int) -> Setbacks: ...

    @abstractmethod
    def workers(self) -> dict[int, Worker]:
        """By part. It may raise SlurmError."""

    @abstractmethod
    def size(self) -> Size: ...

    @abstractmethod
    def input(self) -> Path | None:
        """A file, a folder or a glob. None: it is on the Hub, or not known."""

    @abstractmethod
    def current(self) -> AbstractContextManager[Current]:
        """Reads the input, in the folder and with the variables that its workers had."""

    @abstractmethod
    def default_export(self, kind: str) -> Path: ...

    @abstractmethod
    def check_export(self, path: Path) -> None: ...


def open_batch(folder: Path, reading: Mapping[str, Any] = {}) -> Batch:
    """`reading` has fields of Data, in place of what an output folder says of its input."""
    folder = folder.expanduser().resolve()
    if (folder / RECORD_FILE).exists():
        if reading:
            raise P2PError("a run's config says how its input is read. Leave out the input flags.")
        return _OfRun(Run.open(folder))
    if (folder / ".run").exists():
        raise P2PError(f"{folder} holds the results of a run. Give --run-dir the run's folder.")
    if Layout(folder, "", 0, 1).private.is_dir():
        return _OfWorkers(folder, reading)
    inside = sorted(folder.glob("*/.p2p"))
    hint = f"Did you mean {inside[0].parent}?" if inside else "Make one with `p2p batch create`."
    raise P2PError(f"{folder} is not a run's folder, nor the output of `p2p batch run`. {hint}")


class _OfRun(Batch):
    is_run = True

    def __init__(self, run: Run) -> None:
        self._run, self.folder, self.parts = run, run.folder, run.parts
        self.scan_file = run.index_file

    def progress_file(self, part: int) -> Path:
        return self._run.progress_file(part)

    def rows(self, part: int) -> int:
        return self._run.record.rows[part]

    def setbacks(self, part: int) -> Setbacks:
        return self._run.setbacks(part)

    def workers(self) -> dict[int, Worker]:
        found = {}
        for live in jobs.live(self._run):
            waits = "ending" if live.is_ending else "queued"
            state: Any = "running" if live.job.state == "RUNNING" else waits
            found[live.part] = Worker(live.job.id, state, live.job.reason)
        return found

    def size(self) -> Size:
        config = self._run.config()
        gpus = config.gpus_per_node * config.num_nodes_per_inference_server
        return Size(config.num_inference_servers, gpus)

    def input(self) -> Path | None:
        path = Path(self._run.config().data.path)
        return path if path.is_absolute() else None

    @contextmanager
    def current(self) -> Iterator[Current]:
        from p2p.batch.runs import fixed
        from p2p.batch.worker.part import layout_of
        from p2p.data.results.ledger import Ledger

        config = self._run.config()
        with config.as_in_a_job():
            rows, first = fixed.unchanged_input(self._run, config), self._run.job(config, 0)
            own = [replace(first, part=n, progress_file=self.progress_file(n)) for n in self.parts]
            yield Ledger(rows, layout_of(first)), own

    def default_export(self, kind: str) -> Path:
        return self.folder / f"export.{kind}"

    def check_export(self, path: Path) -> None:
        from p2p.batch.runs import fixed

        config = self._run.config()
        fixed.check_outside_input(config, path, "--output")
        if path.is_relative_to(self._run.output_folder(config).resolve()):
            raise P2PError("--output lies among the run's results. Choose another place.")


class _Metadata(msgspec.Struct):
    input: str
    num_samples: int | None
    sample_seed: int | None


class _OfWorkers(Batch):
    is_run = False

    def __init__(self, folder: Path, reading: Mapping[str, Any]) -> None:
        self.folder, self._reading = folder, reading
        layout = Layout(folder, "", 0, 1)
        self.scan_file = layout.scan
        self._facts = origin.facts if (origin := manifest.read(layout)) else {}
        # Until its server runs, a worker has left only its progress.
        ranks = [
            each.name[5:] for each in layout.private.glob("rank_*") if each.name[5:].isdecimal()
        ]
        count = self._facts.get("number of workers") or max(map(int, ranks), default=0) + 1
        self.parts = range(int(count))
        self._format: Any = self._facts.get("output format", "jsonl")

    def _layout(self, part: int = 0) -> Layout:
        return Layout(self.folder, self._format, part, len(self.parts))

    def progress_file(self, part: int) -> Path:
        return self._layout(part).progress

    def rows(self, part: int) -> int | None:
        with suppress(P2PError):
            return written.rows if (written := self.progress(part)) else None
        return None

    def setbacks(self, part: int) -> Setbacks:
        written = self.progress(part)
        return Setbacks(count=1, cause=written.error) if written and written.error else Setbacks()

    def workers(self) -> dict[int, Worker]:
        holders = {part: locks.holder(self._layout(part).own("lock")) for part in self.parts}
        return {part: Worker(who[0], "running", who[1]) for part, who in holders.items() if who}

    def size(self) -> Size:
        return Size(len(self.parts), 0)

    def input(self) -> Path | None:
        if not (self._facts and (self._reading or output.recall(self._layout()))):
            return None  # It is older, and its input could not change.
        data, base = self._data()
        path = base / Path(data.path).expanduser()
        return path if path.exists() or set("*?[") & set(data.path) else None

    def _data(self) -> tuple[Data, Path]:
        """With the folder that its paths start at."""
        data, base = output.recall(self._layout()) or (self._older_data(), Path.cwd())
        copy = next(self.folder.glob("input.*"), None)
        if copy and not (base / Path(data.path).expanduser()).exists():
            data = replace(data, path=str(copy))
        data = replace(data, request_values={}, **self._reading)
        if not data.path:
            raise P2PError(f"{self.folder} does not say what its input was. Give --input.")
        return data, base if base.is_dir() else self.folder

    def _older_data(self) -> Data:
        said = (files.read_record(self._layout(n).metadata, _Metadata, 1) for n in self.parts)
        known = next(filter(None, said), _Metadata("", None, None))
        # Its path may have started anywhere, so the copy is the better guess.
        path = str(next(self.folder.glob("input.*"), known.input))
        return Data(path, "", num_samples=known.num_samples, sample_seed=known.sample_seed or 0)

    @contextmanager
    def current(self) -> Iterator[Current]:
        from p2p.data.results.ledger import Ledger, open_rows

        if not self._facts:
            raise P2PError(f"{self.folder} has no results yet.")
        (data, base), layout = self._data(), self._layout()
        replicate = self._facts.get("--replicate setting", "off") != "off"
        if Path(data.path).parent == self.folder:
            log.info("reading the input from %s.", data.path)
        with contextlib.chdir(base):
            try:
                rows = open_rows(data, layout)
            except P2PError as error:
                raise P2PError(f"{error} {_SAME_FLAGS}") from None
            self._check_reading(rows.settings())
            job = Job(data, self.folder, self._format, parts=len(self.parts), replicate=replicate)
            yield Ledger(rows, layout, replicate), [replace(job, part=n) for n in self.parts]

    def _check_reading(self, now: Mapping[str, str]) -> None:
        """Rows that are read in another way would pass for changed ones, or for other rows."""
        changed = [name for name in now if self._facts.get(name, now[name]) != now[name]]
        # Results with no keys are joined by their position, whatever was asked.
        has_keys = self._layout().ledger.exists()
        for name in ("sample", "id column", *["prompt"] * has_keys):
            if name in changed:
                raise P2PError(f"{self.folder} was made with another {name}. {_SAME_FLAGS}")
        if has_keys and any(name.startswith("user function") for name in changed):
            log.warning(
                "the user function or its arguments have changed. Rows whose request is another "
                "now count as unfinished. %s",
                _SAME_FLAGS,
            )

    def default_export(self, kind: str) -> Path:
        return self.folder.with_name(f"{self.folder.name}-export.{kind}")

    def check_export(self, path: Path) -> None:
        data, base = self._data()
        if would_read(base / Path(data.path).expanduser(), path):
            raise P2PError(f"--output is or lies in the input, {data.path}. Choose another place.")
        # A folder of Parquet results is read as one table.
        is_own = self._format == "parquet" or _OWN_FILE.fullmatch(path.name)
        is_inside = path.is_relative_to(self.folder)
        if (is_inside and is_own) or path.is_relative_to(self._layout().private):
            raise P2PError("--output lies among the results. Choose another place.")
