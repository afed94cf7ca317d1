"""The Arrow files in which `datasets` keeps rows.

They are read, not mapped as `datasets` does: a mapped file would end up counted as our memory.
"""

from collections.abc import Collection, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from p2p.data.escaping import printable
from p2p.data.source import MARK_EVERY, Mark, Record, unreadable
from p2p.data.tables import BATCH_ROWS, Batch, TableSource
from p2p.data.values import MAX_INT, show, show_all
from p2p.errors import P2PError


class Piece(NamedTuple):
    """The rows to take of one file. A split such as train[:100] has only some."""

    file: str
    start: int = 0
    stop: int = MAX_INT


class ArrowFiles(TableSource):
    def __init__(self, name: str, pieces: list[Piece]) -> None:
        self.name, self._pieces = printable(name), pieces
        self.files = [Path(piece.file) for piece in pieces]
        self.options = {"rows": [piece[1:] for piece in pieces]}

    def read(
        self, start: Mark, columns: Container[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position, first, offset = start.position, start.line, start.offset
        for at, piece in enumerate(self._pieces[first:], first):
            for table, resume_at in _tables(piece, offset if at == first else ""):
                if marks and resume_at and position - marks[-1].position > MARK_EVERY / 2:
                    marks.append(Mark(position, at, resume_at))
                if columns is not None:
                    table = table.select([name for name in table.schema.names if name in columns])
                for row in range(0, table.num_rows, BATCH_ROWS):
                    rows = table.slice(row, min(BATCH_ROWS, table.num_rows - row))
                    yield from Batch(rows).records(position + row)
                position += table.num_rows


def _tables(piece: Piece, offset: str) -> Iterator[tuple[pa.RecordBatch, str]]:
    """Each with the offset from which it can be read again, if it can."""
    try:
        with pa.OSFile(piece.file) as file, pa.ipc.open_stream(file) as reader:
            # Dictionaries stand between the tables, so they allow no jump.
            seeks = not any("dictionary<" in str(kind) for kind in reader.schema.types)
            byte, row = map(int, offset.split()) if offset else (file.tell(), 0)
            file.seek(byte)
            for table in reader:
                low, high = max(piece.start - row, 0), min(piece.stop - row, table.num_rows)
                if low < high:
                    yield table.slice(low, high - low), f"{byte} {row}" if seeks else ""
                byte, row = file.tell(), row + table.num_rows
                if row >= piece.stop:
                    return
    except (OSError, pa.ArrowException) as error:
        raise unreadable(piece.file, error) from None


class _Splits(msgspec.Struct):
    splits: list[str]


class _File(msgspec.Struct):
    filename: str


class _State(msgspec.Struct, rename={"files": "_data_files"}):
    files: list[_File]


def open_saved(folder: Path, split: Any) -> ArrowFiles:
    """What `save_to_disk` wrote, from a Dataset or a DatasetDict."""
    name = folder.resolve().name
    try:
        if (index := folder / "dataset_dict.json").exists():
            splits = msgspec.json.decode(index.read_bytes(), type=_Splits).splits
            folder /= choose_split(str(folder), splits, split)
        index = folder / "state.json"
        state = msgspec.json.decode(index.read_bytes(), type=_State)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise P2PError(f"{unreadable(index, error)} Name a folder from save_to_disk.") from None
    return ArrowFiles(name, [Piece(str(folder / each.filename)) for each in state.files])


def choose_split(dataset: str, splits: Collection[str], split: Any) -> str:
    if not split and len(splits) != 1:
        raise P2PError(
            f"{dataset} has the splits {show_all(splits)}. Name one as `split` in the dataset's "
            "arguments."
        )
    if split and str(split) not in splits:
        raise P2PError(f"{dataset} has no split {show(split)}. It has {show_all(splits)}.")
    return str(split or next(iter(splits)))
