"""Writes answers beside rows of any shape, as one table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from p2p.errors import P2PError

Format = Literal["parquet", "jsonl"]
Row = dict[str, Any]
Joined = tuple[Sequence[Row], pa.Table]  # input rows, and as many answers

MAX_COLUMNS = 2000
# These columns of the answers come as JSON text. In Parquet the last two get their values' type.
_JSON = ("response", "error", "function_output", "turns")
_TYPED_JSON = _JSON[2:]

_LONGEST_TYPE = 20_000  # characters; an object whose keys are data would grow without end
_DEEPEST_TYPE = 32  # readers of Parquet refuse a deep schema
encode = msgspec.json.Encoder(enc_hook=str).encode


def write(path: Path, kind: Format, joined: Callable[[], Iterable[Joined]]) -> None:
    """The first rows mostly tell the columns and their types. If not, it writes a second time."""
    table = _Parquet() if kind == "parquet" else _Jsonl()
    try:
        while not _write(path, table, joined()):
            pass
    except pa.ArrowException as error:
        raise P2PError(f"these rows do not fit Parquet ({error}). Export them as JSONL.") from None


def _write(path: Path, table: "_Parquet | _Jsonl", joined: Iterable[Joined]) -> bool:
    """Whether the columns stayed as they began."""
    first, put = None, None
    with ExitStack() as stack:
        for rows, answers in joined:
            columns, batch = table.convert(rows, answers)
            if put is None:
                first, put = columns, table.open(path, columns, stack)
            if columns != first:
                first = None
            else:
                put(batch)
    return first is not None


class _Jsonl:
    def __init__(self) -> None:
        self._names: dict[str, None] = {}

    def convert(self, rows: Sequence[Row], answers: pa.Table) -> tuple[list[str], Iterator[bytes]]:
        self._names |= _keys(rows)
        names = _renamed(self._names, answers.column_names)
        return list(names), self._lines(names, rows, answers)

    def open(self, path: Path, _: object, stack: ExitStack) -> Callable[[Any], None]:
        return stack.enter_context(path.open("wb")).writelines

    def _lines(
        self, names: dict[str, str], rows: Sequence[Row], answers: pa.Table
    ) -> Iterator[bytes]:
        as_json = [name for name in _JSON if name in answers.column_names]
        for row, answer in zip(rows, answers.to_pylist(), strict=True):
            answer |= {name: answer[name] and msgspec.Raw(answer[name]) for name in as_json}
            yield encode({new: row.get(old) for old, new in names.items()} | answer) + b"\n"


class _Parquet:
    def __init__(self) -> None:
        self._inputs, self._ours = _Types(), _Types()

    def convert(self, rows: Sequence[Row], answers: pa.Table) -> tuple[pa.Schema, pa.Table]:
        names = _renamed(self._inputs.known | _keys(rows), answers.column_names)
        columns = {
            new: self._inputs.array(old, [row.get(old) for row in rows])
            for old, new in names.items()
        }
        columns |= zip(answers.column_names, answers.columns, strict=True)
        for name in set(_TYPED_JSON) & {*answers.column_names}:
            values = [text and msgspec.json.decode(text) for text in answers[name].to_pylist()]
            columns[name] = self._ours.array(name, values)
        table = pa.table(columns)
        return table.schema, table

    def open(self, path: Path, schema: pa.Schema, stack: ExitStack) -> Callable[[Any], None]:
        return stack.enter_context(pq.ParquetWriter(path, schema, compression="zstd")).write


class _Types:
    """For each column, a type that holds all its values so far. None: they are JSON text."""

    def __init__(self) -> None:
        self.known: dict[str, pa.DataType | None] = {}

    def array(self, name: str, values: list[Any]) -> pa.Array:
        if (kind := self.known.get(name, pa.null())) is not None:
            try:
                array = pa.array(values)
                kind = self.known[name] = _widened(kind, array.type)
                # Parquet has no type for an object with no keys, though later rows may bring some.
                if kind is not None and "struct<>" not in str(kind):
                    return array if array.type == kind else pa.array(values, kind)
            except (pa.ArrowException, OverflowError):
                self.known[name] = None
        return pa.array([None if each is None else encode(each) for each in values], pa.string())


def _keys(rows: Sequence[Row]) -> dict[str, None]:
    return dict.fromkeys(name for shape in dict.fromkeys(map(tuple, rows)) for name in shape)


def _renamed(inputs: dict[str, Any], ours: list[str]) -> dict[str, str]:
    """An input column that is named like one of ours gets `input_` in front."""
    if len(inputs) > MAX_COLUMNS:
        raise P2PError(
            f"the input has more than {MAX_COLUMNS:,} columns. Export with --without-input."
        )
    names = {}
    for old in inputs:
        new = old
        while new in ours or (new != old and new in inputs):
            new = f"input_{new}"
        names[old] = new
    return names


def _widened(so_far: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    both = [pa.schema({"column": kind}) for kind in (so_far, new)]
    kind = pa.unify_schemas(both, promote_options="permissive").field(0).type
    return kind if len(str(kind)) <= _LONGEST_TYPE and _depth(kind) <= _DEEPEST_TYPE else None


def _depth(kind: pa.DataType) -> int:
    return 1 + max((_depth(kind.field(at).type) for at in range(kind.num_fields)), default=0)
