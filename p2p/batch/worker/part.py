"""A worker's rows, and all that is saved about them."""

from collections.abc import Iterable, Iterator
from itertools import compress, count, filterfalse
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from p2p.batch import origin, output
from p2p.batch.job import Job
from p2p.batch.worker import copies
from p2p.batch.worker.report import Report
from p2p.data.bodies import COMPLETION
from p2p.data.results import manifest
from p2p.data.results.jsonl_store import JsonlStore
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import Ledger
from p2p.data.results.origin import BEGUN_IN_VERSION_1, FINGERPRINT_PREFIX, Origin, digest
from p2p.data.results.responses import Result
from p2p.data.results.review import Review
from p2p.data.rows import Row
from p2p.data.sampling import NO_LIMIT
from p2p.locks import Lock

if TYPE_CHECKING:
    from p2p.data.results.parquet_store import ParquetStore


class Changes(NamedTuple):
    """Rows that wait for an answer and were not in the first input, and answers that moved."""

    new: int = 0
    changed: int = 0
    set_aside: int = 0
    brought_back: int = 0


def layout_of(job: Job) -> Layout:
    return Layout(job.output_dir, job.output_format, job.part, job.parts)


class Part:
    def __init__(self, job: Job, ledger: Ledger, lock: Lock) -> None:
        self.job, self.layout, self.rows = job, layout_of(job), ledger.rows
        self._ledger, self._share, self._lock = ledger, ledger.share(job.part), lock
        self.report = Report(job, self.layout)
        self.report.progress.rows = self._total = self._share.rows
        self.report.progress.rows_digest = ledger.digest
        self._store = _store(self.layout, self.rows.id_type)
        self._recovered: int | None = None  # rows, once all have been counted
        self._fault: Exception | None = None
        self._origin, self._fingerprint = Origin(), ""
        # Folders begun in version 1 keep the server's 16 tokens for a plain completion.
        kept = manifest.read(self.layout) or Origin({}, {})
        is_version_1 = kept.settings is None or BEGUN_IN_VERSION_1 in kept.facts
        self._lifts_limit = job.data.server == "own" and not is_version_1

    @property
    def rows_left(self) -> int:
        return self._total - self.report.count

    def requests(self, indexes: Iterable[int] | None = None) -> Iterator[Row]:
        """By default, of the rows that have no result."""
        if indexes is None:
            own = compress(count(), self._share.marks)
            indexes = filterfalse(self.report.finished.__contains__, own)
        for row in self.rows.requests(indexes):
            row.body = row.body and self._completed(row.path, row.body)
            yield row

    def request_for(self, given: Any, system: Any, values: dict[str, Any]) -> tuple[str, dict]:
        """The path and the body of what a row's function asks. Raises BadValue."""
        meaning = self.rows.bodies.asked(given, system, values)
        return meaning.path, self._completed(meaning.path, self.rows.bodies.make(meaning))

    def _completed(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        return {"max_tokens": NO_LIMIT} | body if self._lifts_limit and path == COMPLETION else body

    def recover(self) -> Changes:
        """Counts the results so far, mends what a kill left, and takes in what rows changed."""
        report, earlier, share = self.report, self.report.earlier, self._share
        is_outdated = earlier.rows is not None and earlier.rows_digest != self._ledger.digest
        if is_outdated or (self.job.retry_failed and earlier.failed):
            # A kill in the rewrite must not leave `done`.
            report.earlier = msgspec.structs.replace(earlier, state="starting", rows_digest="-")
            report.save(report.earlier)
        review = Review(self.layout, self._ledger, share)
        review.run(self._store, report.take, self.job.retry_failed)
        self._recovered = report.count
        if manifest.read(self.layout):
            output.remember(self.job, self.layout)
            copies.keep(self.job, self.rows, self.layout)
        own, finished = (
            np.frombuffer(marks, bool)
            for marks in (share.marks, report.finished.marks(self.rows.total))
        )
        _, new, changed = self._ledger.kinds(own & ~finished)
        return Changes(new, changed, review.set_aside, review.brought_back)

    def begin(self) -> None:
        """Binds the folder to this job. Up to here, a mistyped model costs no folder."""
        output.remember(self.job, self.layout)
        self._origin = origin.keep(self.job, self.rows, self.layout)
        copies.keep(self.job, self.rows, self.layout)

    def add(self, result: Result) -> None:
        self._lock.check()
        if result.response:
            self._check_server(result.response.get("system_fingerprint"))
        for turn in result.turns or ():
            self._check_server(turn["response"].get("system_fingerprint"))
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

    def end(self, error: str | None = None, is_attempt: bool = True) -> None:
        report, is_counted = self.report, self._recovered is not None
        if not is_counted:
            report.progress = report.earlier
        last, is_done = report.progress, is_counted and not self.rows_left
        last.state, last.error = "crashed" if error else "done" if is_done else "stopped", error
        if is_done or self._recovered not in (None, report.count):
            last.idle_attempts = 0
        elif is_attempt and not error:
            last.idle_attempts += 1
        if is_done and not self._total:  # More workers than rows: each still leaves its files.
            self.begin()
            if self.layout.format == "jsonl":
                self.layout.results.touch()
        try:
            if is_done or (is_counted and (report.count or self.layout.metadata.exists())):
                report.save_metadata()
        finally:
            report.save(last)


def _store(layout: Layout, id_type: type) -> "JsonlStore | ParquetStore":
    if layout.format == "jsonl":
        return JsonlStore(layout.results, layout.own("draft"))
    from p2p.data.results.parquet_store import ParquetStore

    return ParquetStore(layout, id_type)
