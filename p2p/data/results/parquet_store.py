"""Results as Parquet files, with a journal for those that came since the last checkpoint.

A checkpoint replaces the part's last file with one that has the journal's rows too, until that
file is full. It takes one rename, so the folder never holds a row twice or half a file. The old
row groups keep their bytes and places, for a reader that has read the old footer.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from p2p.data.results import columns, disk, responses
from p2p.data.results.layout import Layout
from p2p.data.results.responses import Fate, Result
from p2p.errors import P2PError

FULL_ROWS = 100_000
FULL_BYTES = 64 * 2**20  # in memory
_FULL_GROUPS = 120
_CHECKPOINT_S = 60
_JOURNAL_BYTES = 16 * 2**20  # at which a checkpoint comes sooner
_BATCH_ROWS = 1024
_KEPT = frozenset((Fate.KEEP, Fate.RESTATE))


def read(layout: Layout) -> Iterator[Result]:
    """Journals first: one that is gone by now is in the files. One that is not may be there too."""
    seen = set()
    for path in layout.journals():
        with suppress(FileNotFoundError), path.open("rb") as file:
            for _, result in responses.from_lines(file):
                if result and (mark := (result.key or result.index)) not in seen:
                    seen.add(mark)
                    yield result
    for path in layout.tables():
        with suppress(FileNotFoundError):
            yield from (each for each in _results(path) if (each.key or each.index) not in seen)


def _results(path: Path, names: list[str] | None = None) -> Iterator[Result]:
    try:
        with pq.ParquetFile(path) as file:
            names = names and [name for name in names if name in file.schema_arrow.names]
            for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                yield from map(columns.to_result, batch.to_pylist())
    except (pa.ArrowException, KeyError):
        raise P2PError(
            f"{path} is damaged, or not from `p2p batch`. Remove it, and its rows run again."
        ) from None


class ParquetStore:
    def __init__(self, layout: Layout, id_type: type) -> None:
        self._layout, self._id_type, self._schema = layout, id_type, columns.schema(id_type)
        self._journal: disk.Appender | None = None
        self._journals = 0
        self._swap = threading.Lock()
        self._last = 0  # the number of the file that takes new rows
        self._wait_s, self._saved_at = 1.0, time.monotonic()

    def recover(
        self,
        judge: Callable[[Result], Fate],
        restate: Callable[[Result], object],
        put_aside: Callable[[Result], object],
        before_change: Callable[[], object],
    ) -> None:
        """Leaves only the results that `judge` keeps, and no journal."""

        def reviewed(path: Path, fates: list[Fate]) -> Iterator[pa.Table]:
            left = iter(fates)
            for group in _groups(path):
                own = list(islice(left, group.num_rows))
                for result in _as_results(group.filter([f is Fate.SET_ASIDE for f in own])):
                    restate(result)  # It may have no key yet.
                    put_aside(result)
                group = group.filter([fate in _KEPT for fate in own])
                if group.num_rows:
                    is_right = Fate.RESTATE not in own and group.schema.equals(self._schema)
                    is_right = is_right and not group["key"].null_count
                    yield group if is_right else self._restated(group, restate)
            before_change()

        for path in self._layout.tables():
            self._last = int(path.stem[-6:])
            fates = [*map(judge, _results(path, columns.WITHOUT_RESPONSE))]
            if _KEPT.isdisjoint(fates):  # `datasets` cannot read a file with no rows.
                deque(reviewed(path, fates), maxlen=0)
                path.unlink()
            elif {*fates} != {Fate.KEEP} or not pq.read_schema(path).equals(self._schema):
                self._write(path, reviewed(path, fates))

        def is_kept(result: Result) -> bool:
            if (fate := judge(result)) is Fate.SET_ASIDE:
                put_aside(result)
            return fate in _KEPT

        for path in self._layout.journals():
            self._fold(path, is_kept)
            before_change()
            path.unlink()

    def _restated(self, group: pa.Table, restate: Callable[[Result], object]) -> pa.Table:
        results = list(_as_results(group.select(columns.WITHOUT_RESPONSE)))
        for result in results:
            restate(result)
        for name in ("id", "index", "key"):
            field = self._schema.field(name)
            values = pa.array(map(attrgetter(name), results), field.type)
            group = group.set_column(self._schema.get_field_index(name), field, values)
        return group

    def add(self, result: Result) -> None:
        with self._swap:
            if self._journal is None:
                self._journals += 1
                self._journal = disk.Appender(self._layout.journal(self._journals))
            self._journal.add(responses.to_line(result))

    def checkpoint(self) -> None:
        """Another thread may call this while results are added."""
        if journal := self._journal:
            is_due = time.monotonic() - self._saved_at >= self._wait_s
            if is_due or journal.size >= _JOURNAL_BYTES:
                self._wait_s = min(2 * self._wait_s, _CHECKPOINT_S)
                self.close()
            else:
                journal.sync()

    def close(self) -> None:
        with self._swap:
            journal, self._journal = self._journal, None
        if journal:
            journal.close()
            self._fold(journal.path, lambda _: True)
            journal.path.unlink()
            self._saved_at = time.monotonic()

    def _fold(self, journal: Path, is_new: Callable[[Result], bool]) -> None:
        tables: list[pa.Table] = []
        with journal.open("rb") as file:
            for results in _batches(responses.from_lines(file), is_new):
                tables.append(columns.to_table(results, self._layout.part, self._id_type))
                if _fill_a_group(*tables):
                    self._extend(tables)
                    tables = []
        if tables:
            self._extend(tables)

    def _extend(self, tables: list[pa.Table]) -> None:
        path = self._layout.table(self._last)
        if self._write(
            path, chain(_groups(path) if path.exists() else (), [pa.concat_tables(tables)])
        ):
            self._last += 1

    def _write(self, path: Path, groups: Iterable[pa.Table]) -> bool:
        """One group in memory at a time. Returns whether the file is full."""
        rows = size = count = 0
        with (
            disk.replacing(path, self._layout.own("draft")) as file,
            pq.ParquetWriter(file, self._schema, compression="zstd") as writer,
        ):
            for group in groups:
                writer.write_table(group.combine_chunks())  # Chunks would decide where pages end.
                rows, size, count = rows + group.num_rows, size + group.nbytes, count + 1
        pa.default_memory_pool().release_unused()
        return rows >= FULL_ROWS or size >= FULL_BYTES or count >= _FULL_GROUPS


def _groups(path: Path) -> Iterator[pa.Table]:
    """In today's schema, but for the type of their ids, which is known only for rows that stay."""
    with pq.ParquetFile(path) as file:
        id_type = str if file.schema_arrow.field("id").type == pa.string() else int
        for number in range(file.num_row_groups):
            group = columns.upgraded(file.read_row_group(number, use_threads=False), id_type)
            yield group.cast(columns.schema(id_type))


def _as_results(table: pa.Table) -> Iterator[Result]:
    for batch in table.to_batches(_BATCH_ROWS):
        yield from map(columns.to_result, batch.to_pylist())


def _fill_a_group(*tables: pa.Table) -> bool:
    rows, size = sum(each.num_rows for each in tables), sum(each.nbytes for each in tables)
    return rows >= FULL_ROWS or size >= _JOURNAL_BYTES


def _batches(
    lines: Iterator[tuple[bytes, Result | None]], is_new: Callable[[Result], bool]
) -> Iterator[list[Result]]:
    batch, size = [], 0
    for line, result in lines:
        if result and is_new(result):
            batch.append(result)
            size += len(line)
            if size >= 2**20:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
