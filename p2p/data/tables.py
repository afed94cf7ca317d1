"""Parquet files, and the way from any Arrow table to rows."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from p2p.data.escaping import printable
from p2p.data.json_files import parse_json
from p2p.data.source import Mark, Record, Source, unreadable
from p2p.data.values import BadValue
from p2p.errors import P2PError

BATCH_ROWS = 256

# A record's number holds both its file and its row there.
_FILE_STEP = 1 << 40
_NOT_PYTHON = (ValueError, OverflowError, pa.ArrowException, BadValue)


class Batch:
    """Rows that become Python objects only if one of them is asked for."""

    def __init__(self, table: pa.RecordBatch, constants: dict[str, str]) -> None:
        self._table, self._constants = table, constants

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
            row = self._rows[at] if self._rows else _to_rows(self._table.slice(at, 1))[0]
        except _NOT_PYTHON as error:
            raise BadValue(f"a value cannot be read ({error}).") from None
        return self._constants | row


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
        return parse_json(value)
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {field.name: _with_json_read(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_read(each, kind.value_type) for each in value]
    return value


class TableSource(Source):
    pads_with_nulls = True

    def parse(self, raw: tuple[Batch, int]) -> dict[str, Any]:
        return raw[0].row(raw[1])

    def place(self, number: int) -> str:
        return f"{self.name} row {number}"


class Parquet(TableSource):
    def __init__(self, path: Path) -> None:
        self.name = printable(path.resolve().name)
        root = path if path.is_dir() else path.parent
        self.files = _find_files(path) if path.is_dir() else [path]
        self._names = [printable(str(file.relative_to(root))) for file in self.files]
        # A folder named lang=en gives its rows that column.
        self._constants = [
            dict(unquote(part).split("=", 1) for part in Path(name).parent.parts if "=" in part)
            for name in self._names
        ]
        self.options = {"folders": self._constants}

    def read(
        self, start: Mark, columns: Collection[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position, first_group = start.position, int(start.offset or 0)
        for at in range(start.line, len(self.files)):
            with self._open(at) as file:
                names = file.schema_arrow.names
                wanted = None if columns is None else [each for each in names if each in columns]
                before = sum(file.metadata.row_group(n).num_rows for n in range(first_group))
                for group in range(first_group, file.num_row_groups):
                    if marks is not None:
                        marks.append(Mark(position, at, str(group)))
                    for table in file.iter_batches(BATCH_ROWS, [group], wanted, use_threads=False):
                        number = at * _FILE_STEP + before
                        yield from Batch(table, self._constants[at]).records(number)
                        position, before = position + table.num_rows, before + table.num_rows
            first_group = 0

    def place(self, number: int) -> str:
        at, row = divmod(number, _FILE_STEP)
        return f"{self._names[at]} row {row}"

    @contextmanager
    def _open(self, at: int) -> Iterator[pq.ParquetFile]:
        try:
            # Without these settings a whole row group is read at once, and may hold gigabytes.
            with pq.ParquetFile(self.files[at], buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise unreadable(self.files[at], error) from None


def _find_files(folder: Path) -> list[Path]:
    """Writers keep unfinished files and their own notes under names that start with . or _."""
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".parquet", ".pq")
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )
    if not files:
        raise P2PError(
            f"{folder} holds no Parquet file, and no dataset from save_to_disk. "
            "For JSONL or CSV, name the file itself."
        )
    return files
