"""The input as a stream of requests: the same rows, in the same order, for every worker."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any

import msgspec

from p2p import files
from p2p.data import misread, scan
from p2p.data.bodies import CHAT, COMPLETION, Bodies, Meaning, UsedColumns
from p2p.data.formats import open_source
from p2p.data.function import load_function
from p2p.data.layout import ID_COLUMNS
from p2p.data.source import Record, digest
from p2p.data.spec import Data
from p2p.data.values import BadValue, located, show
from p2p.errors import P2PError

# A part gets this many runs of rows, spread over the input: few enough to seek to each, and
# enough to share the work when the input is sorted by length.
_RUNS = 16


class Row(msgspec.Struct):
    index: int  # among all selected rows, from 0
    id: str | int | None  # None: a problem left the row no id of its own
    place: str
    path: str  # under a base URL that ends in /v1
    body: dict[str, Any] | None  # shares the defaults' values with other rows
    problem: str | None = None  # then there is no body


class Rows:
    def __init__(self, data: Data, cache: Path | None = None) -> None:
        """Scans the input, unless `cache` holds a scan of the same data."""
        if data.num_samples is not None and data.num_samples < 1:
            raise P2PError(f"the number of samples must be at least 1, not {data.num_samples}.")
        self._data, self._function = data, load_function(data)
        self._source = source = open_source(data)
        self._stamp = source.stamp()
        # Offsets in a text file are in a form that belongs to the interpreter.
        settings = self._settings() | {"request values": ""}
        key = digest([self._stamp, source.options, settings, sys.version_info[:2]])
        saved = scan.load(cache, key) if cache else None
        self._scan = saved or scan.scan(data, source, self._function, key)
        if cache and not saved:
            scan.save(cache, self._scan)
        self.layout, self.files = self._scan.layout, source.files
        self._bodies = Bodies(data, self.layout)
        # What answers from before version 2 of the scan got wrong, if anything.
        self.misread = (
            misread.in_values(data.request_values) or self._scan.misread or self._scan.recut
        )
        sample = self._scan.sample
        self._positions: Sequence[int] = (
            range(self._scan.rows) if sample is None else memoryview(sample).cast("q")
        )
        self.total = len(self._positions)
        self.id_type: type = int if self._scan.ids_are_numbers else str

    def count(self, part: int, parts: int) -> int:
        return sum(map(len, _runs(self.total, part, parts)))

    def requests(
        self, part: int = 0, parts: int = 1, skip: Callable[[int], bool] | None = None
    ) -> Iterator[Row]:
        """A part's rows by ascending index, without those whose index `skip` accepts."""
        indexes: Iterable[int] = chain.from_iterable(_runs(self.total, part, parts))
        indexes = filterfalse(skip, indexes) if skip else indexes
        columns = None if self._function else UsedColumns(self._data, self.layout)
        for index, place, raw in self._records(indexes, columns):
            own, row = self._row(index, raw)
            if own is not None:
                own = self.id_type(own)
            try:
                if isinstance(row, BadValue):
                    raise row
                path, body = self._bodies.make(row, self._source.pads_with_nulls(raw))
                yield Row(index, own, place, path, body)
            except BadValue as problem:
                path = COMPLETION if self._data.api == "completion" else CHAT
                yield Row(index, own, place, path, None, str(problem))

    def meanings(self) -> Iterator[tuple[Any, str, dict[str, Any], Meaning]]:
        """Each row's id as it was given, its place, its other columns, and what it asks for."""
        for index, place, raw in self._records(range(self.total)):
            own, row = self._row(index, raw)
            with located(place):
                if isinstance(row, BadValue):
                    raise row
                meaning = self._bodies.read(row, self._source.pads_with_nulls(raw))
            for name in (self.layout.id_column, *ID_COLUMNS):
                if name in row and row[name] in (own, None):
                    del row[name]
            yield own, place, row, meaning

    def originals(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each index with its row as stored. A row that cannot be read is empty."""
        for index, _, raw in self._records(range(self.total)):
            try:
                yield index, self._source.parse(raw)
            except BadValue:
                yield index, {}

    def save_sample(self, path: Path) -> None:
        encode = msgspec.json.Encoder(enc_hook=str).encode
        try:
            with files.replacing(path) as file:
                file.writelines(encode(row) + b"\n" for _, row in self.originals())
        except OSError as error:
            raise P2PError(f"cannot write {path}: {error.strerror}.") from None

    def fingerprint(self) -> dict[str, str]:
        """Digests of all that may not change on a resume, under the names that a user knows."""
        content = [self._scan.content_digest, self._source.options]
        digests = {"input": digest(content), **self._settings()}
        if self.misread:  # Results can still be joined to their rows, unless those have moved.
            name = "input" if self._scan.recut else "request values"
            digests[name] = digest([digests[name], 2])
        return digests

    def _settings(self) -> dict[str, str]:
        data, function = self._data, self._function
        settings = {
            "id column": data.id_column,
            "prompt": [data.input_column, data.api],
            "request values": data.request_values,
            "user function": function and [function.code, function.name, data.udf_arguments],
            "model": data.model,
            "sample": data.num_samples and [data.num_samples, data.sample_seed],
        }
        return {name: digest(value) for name, value in settings.items()}

    def _records(
        self, indexes: Iterable[int], columns: Container[str] | None = None
    ) -> Iterator[tuple[int, str, Any]]:
        """Each index with its row's place, and what the source parses."""
        self._check_unchanged()
        marks, positions = self._scan.marks, self._positions
        records: Iterator[Record] | None = None
        following, last_number = 0, -1
        for index in indexes:
            position = positions[index]
            if records is None or position != following:
                mark = marks[bisect_right(marks, position, key=lambda each: each.position) - 1]
                if records is None or mark.position > following:
                    records, following = self._source.read(mark, columns), mark.position
                next(islice(records, position - following, position - following), None)
            record, following = next(records, None), position + 1
            if record is None:
                raise self._changed()
            number, raw = record
            among = f" (row {position + 1})" if number == last_number else ""
            yield index, self._source.place(last_number := number) + among, raw
        self._check_unchanged()

    def _row(self, index: int, raw: Any) -> tuple[str | int | None, dict[str, Any] | BadValue]:
        """The id, if the row has one of its own, and the row after the user's function."""
        layout, function, position = self.layout, self._function, self._positions[index]
        own: str | int | None = position if layout.id_column is None else None
        try:
            row = self._source.parse(raw)
            if function and layout.function_makes_ids:
                row, function = function(row), None
            if own is None:
                own = self._own_id(row, position)
            return own, function(row) if function else row
        except BadValue as problem:
            return own, problem

    def _own_id(self, row: dict[str, Any], position: int) -> str | int:
        own = self.layout.id_of(row, position)
        if self._scan.repeats and (first := self._scan.first_with_same_id(position)) is not None:
            raise BadValue(
                f"the id {show(own)} is already that of {self._source.place(first)}. "
                "Give each row its own id."
            )
        if self.id_type is int and type(own) is str:
            raise BadValue(f"the id {show(own)} is not the one that the row had in the scan.")
        return own

    def _check_unchanged(self) -> None:
        if (stamp := self._source.stamp()) != self._stamp:
            if self._source.content_digest() != self._scan.content_digest:
                raise self._changed()
            self._stamp = stamp

    def _changed(self) -> P2PError:
        return P2PError(
            f"{self._data.path} changed while it was being read. Put it back as it was, or start "
            "a new run."
        )


def _runs(total: int, part: int, parts: int) -> Iterator[range]:
    if not 0 <= part < parts:
        raise P2PError(f"there is no part {part} among {parts}: parts are numbered from 0.")
    each, start = total // parts, 0
    for run in range(_RUNS):
        size = each * (run + 1) // _RUNS - each * run // _RUNS
        yield range(start + part * size, start + (part + 1) * size)
        start += parts * size
    yield range(start + part, min(start + part + 1, total))
