"""A worker's rows, and all that is saved about them."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from p2p.batch import origin
from p2p.batch.job import Job
from p2p.batch.worker.report import Report
from p2p.data.bodies import COMPLETION
from p2p.data.results import disk, manifest
from p2p.data.results.jsonl_store import JsonlStore
from p2p.data.results.layout import Layout
from p2p.data.results.origin import BEGUN_IN_VERSION_1, FINGERPRINT_PREFIX, Origin, digest
from p2p.data.results.responses import Result
from p2p.data.rows import Row, Rows
from p2p.data.sampling import NO_LIMIT
from p2p.locks import Lock

if TYPE_CHECKING:
    from p2p.data.results.parquet_store import ParquetStore

log = logging.getLogger(__name__)

LARGE_INPUT_BYTES = 64 * 2**20


class Part:
    def __init__(self, job: Job, layout: Layout, rows: Rows, lock: Lock) -> None:
        self.job, self.layout, self._rows, self._lock = job, layout, rows, lock
        self._share = (0, 1) if job.replicate else (job.part, job.parts)
        self.report = Report(job, layout)
        self.report.progress.rows = self._total = rows.count(*self._share)
        self._store = _store(layout, rows.id_type)
        self._recovered: int | None = None  # rows, once all have been counted
        self._fault: Exception | None = None
        self._origin, self._fingerprint = Origin(), ""

    @property
    def rows_left(self) -> int:
        return self._total - self.report.count

    def requests(self, skip: Callable[[int], bool]) -> Iterator[Row]:
        """Folders begun in version 1 keep the server's 16 tokens for a plain completion."""
        kept = manifest.read(self.layout) or Origin({}, {})
        is_version_1 = kept.settings is None or BEGUN_IN_VERSION_1 in kept.facts
        for row in self._rows.requests(*self._share, skip):
            if self.job.data.server == "own" and not is_version_1 and row.path == COMPLETION:
                row.body = row.body and {"max_tokens": NO_LIMIT} | row.body
            yield row

    def recover(self) -> None:
        """Counts the results so far, and mends what a kill left."""
        earlier = self.report.earlier
        if self.job.retry_failed and earlier.failed:  # A kill in the rewrite must not leave `done`.
            self.report.save(msgspec.structs.replace(earlier, state="starting"))
        self._store.recover(self.report.take, self.job.retry_failed)
        self._recovered = self.report.count
        if self._recovered and self.rows_left:
            log.info("resuming: %d of %d rows are left.", self.rows_left, self._total)

    def begin(self) -> None:
        """Binds the folder to this job. Up to here, a mistyped model costs no folder."""
        self._origin = origin.keep(self.job, self._rows, self.layout)
        if self.job.part == 0:
            sample = self.layout.beside_results("input_sampled.jsonl")
            if self.job.data.num_samples and not sample.exists():
                self._rows.save_sample(sample)
            if self.layout.format == "jsonl":
                self._keep_input(Path(self.job.data.path).expanduser())

    def add(self, result: Result) -> None:
        self._lock.check()
        if result.response:
            self._check_server(result.response.get("system_fingerprint"))
        self._store.add(result)
        self.report.take(result)

    def _check_server(self, fingerprint: object) -> None:
        """Our servers say what they answer from. Others' fingerprints change for many reasons."""
        if fingerprint != self._fingerprint and str(fingerprint).startswith(FINGERPRINT_PREFIX):
            self._fingerprint = str(fingerprint)
            facts = {"server's model or settings": digest(fingerprint)}
            manifest.keep(self.layout, self._origin.knowing(facts), {})

    def checkpoint(self) -> None:
        """Another thread may call this while results are added."""
        try:
            self._lock.check()
            self._store.checkpoint()
            self.report.save(self.report.progress)
        except Exception as error:
            self._fault = error  # Whoever called may have stopped waiting.
            raise

    def close(self) -> None:
        self._lock.check()
        self._store.close()
        if self._fault:
            raise self._fault

    def end(self, error: str | None = None) -> None:
        report, is_counted = self.report, self._recovered is not None
        if not is_counted:
            report.progress = report.earlier
        last, is_done = report.progress, is_counted and not self.rows_left
        last.state, last.error = "crashed" if error else "done" if is_done else "stopped", error
        if is_done or self._recovered not in (None, report.count):
            last.idle_attempts = 0
        elif not error:
            last.idle_attempts += 1
        if is_done and not self._total:  # More workers than rows: each still leaves its files.
            self.begin()
            if self.layout.format == "jsonl":
                self.layout.results.touch()
        try:
            if is_done or (is_counted and report.count):
                report.save_metadata()
        finally:
            report.save(last)

    def _keep_input(self, source: Path) -> None:
        extension = "".join(source.suffixes[-2 if source.suffix in (".gz", ".zst") else -1 :])
        copy = self.layout.folder / f"input{extension}"
        if os.path.lexists(copy) or not os.path.isfile(source):  # noqa: PTH113
            return
        if source.stat().st_size >= LARGE_INPUT_BYTES:
            with suppress(OSError):  # Some file systems have no links.
                copy.symlink_to(source.resolve())
            return
        with source.open("rb") as old, disk.replacing(copy, self.layout.own("draft")) as new:
            with suppress(OSError):  # A private input stays so.
                os.fchmod(new.fileno(), source.stat().st_mode & 0o666)
            shutil.copyfileobj(old, new)


def _store(layout: Layout, id_type: type) -> "JsonlStore | ParquetStore":
    if layout.format == "jsonl":
        return JsonlStore(layout)
    from p2p.data.results.parquet_store import ParquetStore

    return ParquetStore(layout, id_type)
