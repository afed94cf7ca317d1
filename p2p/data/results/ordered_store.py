"""Results as one file of lines in input order, with a journal for those that finish early."""

import itertools
import logging
import os
import stat
import threading
from array import array
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec

from p2p import files
from p2p.data.prompts import Request
from p2p.data.results import disk
from p2p.data.results.origin import Origin, warn_unrecorded
from p2p.data.results.resume import Earlier
from p2p.errors import P2PError
from p2p.locks import Held, Lock

log = logging.getLogger(__name__)

VERSION = 1  # of the `.origin` file
BESIDE = (".pending", ".origin", ".superseded")
_JOURNAL_BYTES = 16 * 2**20  # at which it is emptied, as soon as nothing in it waits


class _Record(msgspec.Struct):
    version: int
    id: str  # the origin's when the file was begun, from which each line has its mark
    origin: Origin


class OrderedStore:
    """The file and its `.pending` journal together always hold every finished result.

    Nothing that an earlier run left is touched before the first result, and then it is moved
    aside, or resumed.
    """

    def __init__(self, path: Path, count: int) -> None:
        self._name, self._path = path, Path(os.path.realpath(path))
        beside = (Path(f"{self._path}{end}") for end in BESIDE)
        self._journal_path, self._record_path, self._superseded_path = beside
        self._record: _Record | None = None
        self._earlier: Earlier | None = None
        self._files: tuple[disk.Appender, disk.Appender] | None = None
        # The next position and the file's length: one value, so that Ctrl-C cannot part them.
        self._written = (0, 0)
        # Where each result that waits for its turn lies in the journal.
        self._offsets, self._sizes = array("q", [0]) * count, array("q", [0]) * count
        self._waiting = 0
        self._fault: P2PError | None = None
        self._mode, self._open = 0o666, ExitStack()
        with suppress(FileNotFoundError):
            os.close(os.open(self._path, os.O_WRONLY))
            self._mode = stat.S_IMODE(self._path.stat().st_mode)
        try:
            self._lock = self._open.enter_context(Lock(self._hidden("lock")))
        except Held as held:
            raise P2PError(
                f"another run{held.holder} is writing to {path}. Stop it, or choose another "
                "--output-file."
            ) from None

    def begin(self, origin: Origin, requests: Sequence[Request], resume: bool) -> str:
        """Returns the id with which lines are to be marked."""
        self._record = _Record(VERSION, origin.id, origin)
        if resume and self._path.exists():
            kept = files.read_record(self._record_path, _Record, VERSION)
            missing = None if kept else self._record_path
            paths = self._path, self._journal_path, self._superseded_path
            earlier = Earlier(requests, *paths, (kept or self._record).id, missing)
            if kept and any(earlier.marks):
                origin = kept.origin.resumed_by(origin, self._name, "choose another --output-file")
                self._record = _Record(VERSION, kept.id, origin)
            elif earlier.has_unmarked and not all(earlier.marks):
                warn_unrecorded(self._name)
            if earlier.first_stale:
                log.warning(
                    "%d rows have changed, and %d others have no answer. Answers to rows that have "
                    "changed or gone move to %s, and come back if their rows do.",
                    *(earlier.changed, earlier.marks.count(0) - earlier.changed),
                    self._superseded_path,
                )
            self._earlier = earlier
        return self._record.id

    def holds(self, position: int) -> bool:
        """Whether an earlier run answered it."""
        return bool(self._earlier and self._earlier.marks[position])

    def put(self, position: int, text: str) -> None:
        self._lock.check()
        if self._fault:
            raise self._fault
        results, journal = self._files or self._start(has_news=True)
        data = text.encode()
        if position == self._written[0]:
            self._append(position, data)
        else:
            journal.add(data)
            self._note(position, journal.size - len(data), len(data))
        while self._written[0] < len(self._sizes) and self._sizes[self._written[0]]:
            self._take_from_journal(self._written[0])
        if journal.size >= _JOURNAL_BYTES and not self._waiting:
            results.sync()
            journal.cut(0)

    def close(self) -> None:
        with self._open:
            if not self._files and not (self._earlier and all(self._earlier.marks)):
                return
            self._lock.check()
            results, _ = self._files or self._start(has_news=False)
            results.cut(self._written[1])
            for position in range(self._written[0], len(self._sizes)):
                if self._sizes[position]:
                    self._take_from_journal(position)
            results.sync()
            if self._fault:
                raise self._fault
            with suppress(OSError):
                self._journal_path.unlink()

    def _note(self, position: int, offset: int, size: int) -> None:
        self._offsets[position], self._sizes[position] = offset, size
        self._waiting += 1

    def _take_from_journal(self, position: int) -> None:
        assert self._files
        self._append(position, self._files[1].read(self._offsets[position], self._sizes[position]))
        self._waiting -= 1

    def _append(self, position: int, data: bytes) -> None:
        assert self._files
        self._files[0].add(data)
        self._written = (position + 1, self._files[0].size)

    def _start(self, has_news: bool) -> tuple[disk.Appender, disk.Appender]:
        try:
            if self._earlier:
                self._take_over(self._earlier)
            else:
                self._keep_earlier_run()
        except OSError as error:
            raise disk.cannot_write(self._name, error) from None
        if has_news:
            with disk.replacing(self._record_path, self._hidden("draft")) as file:
                file.write(msgspec.json.format(msgspec.json.encode(self._record)) + b"\n")
        results = self._open.enter_context(closing(disk.Appender(self._path, self._mode)))
        journal = self._open.enter_context(closing(disk.Appender(self._journal_path, self._mode)))
        closed = threading.Event()
        syncing = threading.Thread(target=self._sync, args=(closed, results, journal), daemon=True)
        syncing.start()
        self._open.callback(syncing.join)
        self._open.callback(closed.set)
        self._files = results, journal
        return self._files

    def _sync(self, closed: threading.Event, *appenders: disk.Appender) -> None:
        """Off the engine's thread, which a slow disk must not hold up."""
        try:
            while not closed.wait(disk.SYNC_EVERY_S):
                for each in appenders:
                    each.sync()
        except P2PError as error:
            self._fault = error

    def _take_over(self, earlier: Earlier) -> None:
        """Leave the files as if this run had written them: in order up to a gap, the rest waiting.

        A result leaves the first file only once the journal has it, so a kill loses nothing.
        """
        if earlier.first_stale:
            self._superseded_path.touch(self._mode)
            with disk.replacing(self._superseded_path, self._hidden("draft")) as aside:
                with self._superseded_path.open("rb") as before:
                    aside.writelines(line.rstrip(b"\n") + b"\n" for line in before)
                aside.writelines(earlier.stale())
        self._journal_path.touch(self._mode)
        with disk.replacing(self._journal_path, self._hidden("draft")) as journal:
            for position, data in earlier.out_of_place():
                self._note(position, journal.tell(), len(data))
                journal.write(data)
        os.truncate(self._path, earlier.size)
        self._written = (earlier.count, earlier.size)

    def _keep_earlier_run(self) -> None:
        ends = [end for end in ("", *BESIDE) if _has_content(Path(f"{self._path}{end}"))]
        if ends in ([], [".origin"]):
            return
        names = (f"{self._path}.{number}" for number in itertools.count(1))
        kept = next(n for n in names if not any(os.path.lexists(n + e) for e in ("", *BESIDE)))
        for end in ends:
            Path(f"{self._path}{end}").rename(kept + end)
        log.warning("The earlier %s%s is kept as %s%s", self._name, ends[0], kept, ends[0])

    def _hidden(self, end: str) -> Path:
        return self._path.with_name(f".{self._path.name}.{end}")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
