"""Writes rows of any shape, each with its response, as one table."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from p2p.errors import P2PError

Row = Mapping[str, Any]
Joined = Iterable[tuple[Row, Row]]  # an input row, and its values for ADDED
Columns = dict[str, pa.DataType | None]  # None: of no one type, so kept as JSON text

ADDED: Columns = {
    "row_id": pa.string(),
    "response_text": pa.string(),
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "completion_tokens": pa.int64(),
    "response": None,
    "error": None,
}
MAX_COLUMNS = 2000

_BATCH_ROWS = 10_000
_BATCH_BYTES = 16 * 2**20
_LONGEST_TYPE = 20_000  # characters; an object whose keys are data would grow without end
_DEEPEST_TYPE = 32  # readers of Parquet refuse a deep schema
_encode = msgspec.json.Encoder(enc_hook=str).encode

T = TypeVar("T")


def survey(rows: Iterable[Row]) -> Columns:
    """A type for each column that holds for every row, whatever the first rows lack."""
    columns: Columns = {}
    for batch in _batches(rows):
        for name in dict.fromkeys(name for row in batch for name in row):
            if (so_far := columns.get(name, pa.null())) is not None:
                columns[name] = _widened(so_far, [row.get(name) for row in batch])
        if len(columns) > MAX_COLUMNS:
            raise P2PError(f"the input has more than {MAX_COLUMNS:,} columns, too many to export.")
    # Parquet has no type for an object with no keys.
    return {name: None if "struct<>" in str(kind) else kind for name, kind in columns.items()}


def write_jsonl(path: Path, columns: Columns, joined: Joined) -> None:
    names = _names(columns)
    with path.open("wb") as file:
        for row, added in joined:
            file.write(_encode({new: row.get(old) for old, new in names.items()} | dict(added)))
            file.write(b"\n")


def write_parquet(path: Path, columns: Columns, joined: Joined) -> None:
    names = [*_names(columns).values(), *ADDED]
    kinds = [pa.string() if k is None else k for k in (*columns.values(), *ADDED.values())]
    schema = pa.schema(zip(names, kinds, strict=True))
    try:
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for batch in _batches(joined):
                rows, added = zip(*batch, strict=True)
                writer.write(
                    pa.record_batch([*_arrays(rows, columns), *_arrays(added, ADDED)], schema)
                )
    except pa.ArrowException as error:
        raise P2PError(f"these rows do not fit Parquet ({error}). Export them as JSONL.") from None


def _names(columns: Columns) -> dict[str, str]:
    """An input column that is named like one of ours gets `input_` in front."""
    names = {}
    for old in columns:
        new = old
        while new in ADDED or (new != old and new in columns):
            new = f"input_{new}"
        names[old] = new
    return names


def _widened(so_far: pa.DataType, values: list[Any]) -> pa.DataType | None:
    try:
        both = [pa.schema({"column": kind}) for kind in (so_far, pa.array(values).type)]
        kind = pa.unify_schemas(both, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError):
        return None
    return kind if len(str(kind)) <= _LONGEST_TYPE and _depth(kind) <= _DEEPEST_TYPE else None


def _depth(kind: pa.DataType) -> int:
    return 1 + max((_depth(kind.field(at).type) for at in range(kind.num_fields)), default=0)


def _arrays(rows: Iterable[Row], columns: Columns) -> Iterator[pa.Array]:
    for name, kind in columns.items():
        values = [row.get(name) for row in rows]
        if kind is None:
            yield pa.array([None if v is None else _encode(v) for v in values], pa.string())
        else:
            yield pa.array(values, kind)


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(_encode(item))
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
