"""The input as a stream of requests: the same rows, in the same order, for every worker."""

import sys
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from p2p import files
from p2p.data import misread, scan
from p2p.data.bodies import Meaning
from p2p.data.formats import open_source
from p2p.data.function import load_function
from p2p.data.layout import ID_COLUMNS
from p2p.data.reading import Reader, Reading
from p2p.data.source import Record, digest
from p2p.data.spec import Data
from p2p.data.values import BadValue, located, show
from p2p.errors import P2PError


class Row(msgspec.Struct):
    """It has a body, a problem, or what a function that asks is to be given."""

    index: int  # among all selected rows, from 0
    id: str | int | None  # None: a problem left the row no id of its own
    key: int  # stands for its id and its request
    place: str
    path: str = ""  # under a base URL that ends in /v1
    body: dict[str, Any] | None = None  # shares the defaults' values with other rows
    problem: str | None = None
    given: dict[str, Any] | None = None


class Rows:
    def __init__(self, data: Data, cache: Path | None = None) -> None:
        """Scans the input, unless `cache` holds a scan of the same data."""
        if data.num_samples is not None and data.num_samples < 1:
            raise P2PError(f"the number of samples must be at least 1, not {data.num_samples}.")
        import numpy as np

        self._data, self.function = data, load_function(data)
        self._source = source = open_source(data)
        self._stamp = source.stamp()
        # Offsets in a text file are in a form that belongs to the interpreter.
        settings = self.settings() | {"request values": "", "system": data.reads_system_column}
        key = digest([self._stamp, source.options, settings, source.name, sys.version_info[:2]])
        saved = scan.load(cache, key) if cache else None
        self._scan = saved or scan.scan(data, source, self.function, key)
        self._cache = None if saved else cache
        if cache and cache.parent.is_dir():
            self.save_scan()
        self.layout, self.files = self._scan.layout, source.files
        self._reader = Reader(data, source, self.layout, self.function)
        self.bodies, self.content_digest = self._reader.bodies, self._scan.content_digest
        self.problems, self.problem_count = self._scan.problems, self._scan.problem_count
        sample = self._scan.sample
        self.positions: Sequence[int] = (  # of each index, in the whole input
            range(self._scan.rows) if sample is None else memoryview(sample).cast("q")
        )
        self.total = len(self.positions)
        self.id_type: type = int if self._scan.ids_are_numbers else str
        self.keys = np.frombuffer(self._scan.keys, np.int64)
        self.names = np.frombuffer(self._scan.names, np.int64)

    def save_scan(self) -> None:
        """For a cache whose folder did not exist before."""
        if self._cache:
            scan.save(self._cache, self._scan)
            self._cache = None

    def requests(self, indexes: Iterable[int] | None = None) -> Iterator[Row]:
        """The rows with these ascending indexes, or all."""
        keys, asks = self.keys.data, self.function and self.function.asks
        indexes = range(self.total) if indexes is None else indexes
        for index, place, raw in self._records(indexes, self._reader.columns):
            found = self._read(index, raw)
            row = Row(
                index, None if found.id is None else self.id_type(found.id), keys[index], place
            )
            try:
                if found.problem:
                    row.problem = found.problem
                elif asks:
                    row.given = found.row
                else:
                    meaning = self._reader.finish(found, raw)
                    row.path, row.body = meaning.path, self.bodies.make(meaning)
            except BadValue as problem:
                row.problem = str(problem)
            yield row

    def meanings(self) -> Iterator[tuple[Any, str, dict[str, Any], Meaning]]:
        """Each row's id as it was given, its place, its other columns, and what it asks for."""
        for index, place, raw in self._records(range(self.total)):
            found = self._read(index, raw)
            with located(place):
                if found.problem:
                    raise BadValue(found.problem)
                meaning = self._reader.finish(found, raw)
            row = found.row
            for name in (self.layout.id_column, *ID_COLUMNS):
                if name in row and row[name] in (found.id, None):
                    del row[name]
            yield found.id, place, row, meaning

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

    def settings(self, earlier: Mapping[str, str] = {}) -> dict[str, str]:
        """Digests of all that may not change on a resume, under the names that a user knows.

        `earlier` are those to compare with, which may have come from `fingerprint`.
        """
        data, function = self._data, self.function
        settings: dict[str, Any] = {
            "id column": data.id_column,
            "prompt": [data.input_column, data.api, *filter(None, [data.system])],
            "request values": data.request_values,
            "user function": function and [function.code, function.name, data.udf_arguments],
            "model": data.model,
            "sample": data.num_samples and [data.num_samples, data.sample_seed],
        }
        for file, code in function.neighbours.items() if function else ():
            settings[f"user function's {file}"] = code
        digests = {name: digest(value) for name, value in settings.items()}
        if (marked := digest([digests["request values"], 2])) == earlier.get("request values"):
            digests["request values"] = marked
        return digests

    def fingerprint(self) -> dict[str, str]:
        """`settings` and the whole input, for results that have no keys."""
        digests = {"input": self.input_digest(), **self.settings()}
        if not self._scan.recut and self.misread:
            digests["request values"] = digest([digests["request values"], 2])
        return digests

    def input_digest(self) -> str:
        """Results of version 1 can be joined to their rows, unless those have moved."""
        content = digest([self.content_digest, self._source.options])
        return digest([content, 2]) if self._scan.recut else content

    @cached_property
    def misread(self) -> str | None:
        """What answers from before version 2 of the scan got wrong, if anything."""
        return (
            misread.in_values(self._data.request_values)
            or misread.in_rows(self._data, self._source, self.layout, self.function)
            or self._scan.recut
        )

    def _records(
        self, indexes: Iterable[int], columns: Container[str] | None = None
    ) -> Iterator[tuple[int, str, Any]]:
        """Each index with its row's place, and what the source parses."""
        self._check_unchanged()
        marks, positions = self._scan.marks, self.positions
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

    def _read(self, index: int, raw: Any) -> Reading:
        position = self.positions[index]
        found, known = self._reader.read(raw, position), self._scan
        if known.repeats and (first := known.first_with_same_id(position)) is not None:
            found.problem = (
                f"the id {show(found.id)} is already that of {self._source.place(first)}. "
                "Give each row its own id."
            )
            found.id = None
        elif not 0 <= self.keys.item(index) - found.hash < known.rows:
            raise self._changed()  # Its answer would pass for that of the row that was here.
        elif self.id_type is int and type(found.id) is str:
            found.problem = f"the id {show(found.id)} is not the one that the row had in the scan."
            found.id = None
        return found

    def _check_unchanged(self) -> None:
        if (stamp := self._source.stamp()) != self._stamp:
            if self._source.content_digest() != self._scan.content_digest:
                raise self._changed()
            self._stamp = stamp

    def _changed(self) -> P2PError:
        return P2PError(
            f"{self._data.path} changed while it was being read: run the same command to go on."
        )
