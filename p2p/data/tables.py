"""Parquet files, and the way from any Arrow table to rows."""

from collections.abc import Container, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from p2p.data.cells import as_written
from p2p.data.json_files import parse_json
from p2p.data.source import Mark, Record, Source, unreadable
from p2p.data.values import BadValue

BATCH_ROWS = 256

_NOT_PYTHON = (ValueError, OverflowError, pa.ArrowException, BadValue)


class Batch:
    """Rows that become Python objects only if one of them is asked for."""

    def __init__(self, table: pa.RecordBatch) -> None:
        self._table = table

    def records(self, position: int) -> Iterator[Record]:
        return ((position + at, (self, at)) for at in range(self._table.num_rows))

    @cached_property
    def _rows(self) -> list[dict[str, Any]] | None:
        try:
            return _to_rows(self._table)
        except _NOT_PYTHON:
            return None

    def row(self, at: int) -> dict[str, Any]:
        try:
            return self._rows[at] if self._rows else _to_rows(self._table.slice(at, 1))[0]
        except _NOT_PYTHON as error:
            raise BadValue(f"a value cannot be read ({error}).") from None


def _to_rows(table: pa.RecordBatch) -> list[dict[str, Any]]:
    rows = table.to_pylist()
    for field in table.schema:
        if "arrow.json" in str(field.type):
            for row in rows:
                row[field.name] = _with_json_read(row[field.name], field.type)
    return rows


def _with_json_read(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores objects of mixed shape, such as messages, as JSON text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return as_written(parse_json(value))
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {field.name: _with_json_read(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_read(each, kind.value_type) for each in value]
    return value


class TableSource(Source):
    def pads_with_nulls(self, raw: Any) -> bool:
        return True

    def parse(self, raw: tuple[Batch, int]) -> dict[str, Any]:
        return raw[0].row(raw[1])

    def place(self, number: int) -> str:
        return f"{self.name} row {number}"


class Parquet(TableSource):
    def __init__(self, path: Path, name: str) -> None:
        self.name, self.files, self.options = name, [path], {"folders": [{}]}

    def read(
        self, start: Mark, columns: Container[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position, number, first_group = start.position, start.line, int(start.offset or 0)
        try:
            # Without these settings a whole row group is read at once, and may hold gigabytes.
            with pq.ParquetFile(self.files[0], buffer_size=1 << 20, pre_buffer=False) as file:
                names = file.schema_arrow.names
                wanted = None if columns is None else [each for each in names if each in columns]
                for group in range(first_group, file.num_row_groups):
                    if marks is not None:
                        marks.append(Mark(position, number, str(group)))
                    for table in file.iter_batches(BATCH_ROWS, [group], wanted, use_threads=False):
                        yield from Batch(table).records(number)
                        position, number = position + table.num_rows, number + table.num_rows
        except (OSError, pa.ArrowException) as error:
            raise unreadable(self.name, error) from None
