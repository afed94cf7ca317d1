"""A run's folder: what lies where, and the record that `create` leaves in it."""

import errno
import hashlib
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from p2p import files
from p2p.batch import progress
from p2p.batch.job import Job
from p2p.batch.runs import config as configs
from p2p.batch.runs.config import UDF_FILE, Config
from p2p.data.results.origin import Origin
from p2p.data.spec import Data
from p2p.errors import P2PError
from p2p.locks import Lock

VERSION = 2
_SETBACKS_VERSION = 1
CONFIG_FILE = "config.yaml"
RECORD_FILE = "run.json"


class Record(msgspec.Struct, kw_only=True):
    version: int = VERSION
    base: str  # where the config's relative paths start
    num_samples: int | None
    sample_seed: int
    rows: list[int] = []  # of each part
    variables: dict[str, str] | None = None  # that the config's paths name; version 1 has none
    origin: Origin | None = None
    fixed: dict[str, str] = {}  # what version 1 has in place of an origin


class Setbacks(msgspec.Struct, kw_only=True):
    """A part's jobs that ended badly, since it was submitted or last worked to a time limit."""

    version: int = _SETBACKS_VERSION
    count: int = 0
    cause: str | None = None


class Run:
    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record = folder, record
        self.config_file = folder / CONFIG_FILE
        self.udf_file = folder / UDF_FILE
        self.script_file = folder / "job.sbatch"
        self.index_file = folder / "rows.index"
        self.client_logs = folder / "logs" / "client"
        self.server_logs = folder / "logs" / "server"
        self.progress_folder = folder / "progress"

    @classmethod
    def open(cls, folder: Path) -> "Run":
        folder = folder.expanduser().resolve()
        if (record := files.read_record(folder / RECORD_FILE, Record, VERSION)) is None:
            raise P2PError(f"{folder} is not a run's folder. Make one with `p2p batch create`.")
        return cls(folder, record)

    @property
    def origin(self) -> Origin:
        return self.record.origin or Origin(self.record.fixed)

    def save(self, origin: Origin) -> None:
        self.record = msgspec.structs.replace(self.record, version=VERSION, origin=origin, fixed={})
        files.write_record(self.folder / RECORD_FILE, self.record)

    def make_folders(self) -> None:
        """SLURM fails a job, and says nothing, if the folder of its log is missing."""
        for folder in (self.client_logs, self.server_logs, self.progress_folder):
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise P2PError(f"cannot make {folder}: {error.strerror}.") from None

    @property
    def parts(self) -> range:
        return range(len(self.record.rows))

    @property
    def key(self) -> str:
        """Jobs know their run by its path, so a copy of the folder is another run."""
        return hashlib.sha256(bytes(self.folder)).hexdigest()[:16]

    def check_part(self, part: int) -> None:
        check_part(self.parts, part)

    def config(self) -> Config:
        base, variables = Path(self.record.base), self.record.variables
        return configs.load(self.config_file, base, quiet=True, variables=variables)

    def data(self, config: Config) -> Data:
        return replace(
            config.data,
            udf_file=self.udf_file if config.apply_udf else None,
            num_samples=self.record.num_samples,
            sample_seed=self.record.sample_seed,
        )

    def job(self, config: Config, part: int) -> Job:
        return Job(
            data=self.data(config),
            output_dir=self.output_folder(config),
            output_format=config.output_format,
            server=config.server,
            limits=config.limits,
            part=part,
            parts=len(self.parts),
            progress_file=self.progress_file(part),
        )

    def output_folder(self, config: Config) -> Path:
        return config.path(config.output_path) if config.output_path else self.folder / "results"

    def progress_file(self, part: int) -> Path:
        return self.progress_folder / f"{part_name(part)}.json"

    def progress(self, part: int) -> progress.Progress | None:
        return progress.read(self.progress_file(part))

    def setbacks(self, part: int) -> Setbacks:
        found = files.read_record(self._setbacks_file(part), Setbacks, _SETBACKS_VERSION)
        return found or Setbacks()

    def note_setbacks(self, part: int, setbacks: Setbacks) -> None:
        files.write_record(self._setbacks_file(part), setbacks)

    def forget_setbacks(self, part: int) -> None:
        self._setbacks_file(part).unlink(missing_ok=True)

    def _setbacks_file(self, part: int) -> Path:
        return self.progress_folder / f"{part_name(part)}.setbacks.json"

    @contextmanager
    def alone(self) -> Iterator[None]:
        """One `submit` or `cancel` at a time. The lock ends with its process."""
        path, waiting = self.folder / ".lock", "waiting for another submit or cancel of this run"
        with ExitStack() as held:
            try:
                held.enter_context(Lock(path, math.inf, waiting))
            except OSError as error:
                # With no room, no submit can work, and a cancel is what is wanted most.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise P2PError(f"cannot lock {path}: {error.strerror}.") from None
            yield


def check_part(parts: range, part: int) -> None:
    if part not in parts:
        raise P2PError(f"this run has parts 0 to {parts[-1]}, and no part {part}.")


def part_name(part: int) -> str:
    return f"part-{part:04d}"


def load_config(path: Path) -> Config:
    """A run's copy of a config means what the original did."""
    path = path.expanduser().absolute()
    if path.name != CONFIG_FILE or not (path.parent / RECORD_FILE).exists():
        return configs.load(path)
    run = Run.open(path.parent)
    return run.config().model_copy(update={"udf_file": str(run.udf_file)})
