"""A part's results as Arrow tables, from either format. Its worker may be running."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from p2p.batch.export.json_text import json_text
from p2p.batch.export.sorting import pieces
from p2p.data.results import columns, responses
from p2p.data.results.layout import Layout
from p2p.data.results.responses import Result
from p2p.errors import P2PError

_BYTES = 2 * 2**20  # As Python's objects, logprobs take some twenty times as much.
_SCHEMA = columns.schema(str)
_encode = msgspec.json.Encoder().encode


def read(layout: Layout) -> Iterator[pa.Table]:
    """With `text`, a response as JSON unless it is an embedding. A result may come twice."""
    is_parquet = layout.format == "parquet"
    # Journals first: one that is gone by now is in the files.
    for path in layout.journals() if is_parquet else [layout.results]:
        with suppress(FileNotFoundError):
            yield from map(_from_results, _lines(path))
    for path in layout.tables() if is_parquet else []:
        with suppress(FileNotFoundError):
            yield from (each.append_column("text", _texts(each)) for each in _tables(path))


def _lines(path: Path) -> Iterator[list[Result]]:
    batch, size = [], 0
    with path.open("rb") as file:
        for line, result in responses.from_lines(file):
            if result:
                batch.append(result)
                if (size := size + len(line)) >= _BYTES:
                    yield batch
                    batch, size = [], 0
    if batch:
        yield batch


def _from_results(results: list[Result]) -> pa.Table:
    said = [each.response for each in results]
    texts = [_encode(each) if each and "choices" in each else None for each in said]
    try:
        table = _as_they_are(results)
    except (pa.ArrowException, TypeError, OverflowError):
        table = columns.to_table(results, 0, str)
    return table.append_column("text", pa.array(texts, pa.string()))


def _as_they_are(results: list[Result]) -> pa.Table:
    """Several times as quick as fitting each value, for responses that have the usual types."""
    values = {
        "id": [None if each.id is None else str(each.id) for each in results],
        "counts": msgspec.to_builtins([each.counts for each in results]),
    }
    for name in ("response", "error", "index", "key", "output", "turns"):
        values[name] = [*map(attrgetter(name), results)]
    for name in ("output", "turns"):
        values[name] = [None if each is None else _encode(each) for each in values[name]]
    return pa.table({name: pa.array(values[name], _SCHEMA.field(name).type) for name in values})


def _tables(path: Path) -> Iterator[pa.Table]:
    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(_rows_at_once(file.metadata), use_threads=False):
                for piece in pieces(pa.table(batch), _BYTES):
                    yield _upgraded(piece).combine_chunks()
    except (pa.ArrowException, KeyError):
        raise P2PError(
            f"{path} is damaged, or not from `p2p batch`. Remove it, and its rows run again."
        ) from None


def _upgraded(table: pa.Table) -> pa.Table:
    """Where an older file has no extras, nothing can move into the fields that it lacks."""
    if "key" in table.column_names or table["extra"].null_count < table.num_rows:
        return columns.upgraded(table, str)
    return pa.Table.from_struct_array(table.to_struct_array().cast(pa.struct(_SCHEMA)))


def _rows_at_once(file: pq.FileMetaData) -> int:
    """Tokens that repeat take little room in the file, and a number each in memory."""
    groups = [*map(file.row_group, range(file.num_row_groups))]
    values = sum(each.column(at).num_values for each in groups for at in range(each.num_columns))
    size = sum(each.total_byte_size for each in groups) + 8 * values
    return max(1, 2 * _BYTES * file.num_rows // max(size, 1))


def _texts(table: pa.Table) -> pa.Array:
    response = table["response"].combine_chunks()
    said = pc.struct_field(response, "choices")
    # Only `columns` can put back what did not fit the schema, or has another shape there.
    is_reshaped = pc.struct_field(said.flatten(), ["logprobs", "top_logprobs"]).is_valid()
    if not is_reshaped.true_count and said.null_count == response.null_count:
        texts = json_text(response)
        is_slow = pc.and_(said.is_valid(), table["extra"].combine_chunks().is_valid())
    else:
        texts, is_slow = pa.nulls(len(said), pa.string()), said.is_valid()
    rows = table.select(["response", "extra"]).filter(is_slow)
    whole = map(columns.whole_response, *(each.to_pylist() for each in rows.columns))
    return pc.replace_with_mask(texts, is_slow, pa.array([*map(_encode, whole)], pa.string()))
