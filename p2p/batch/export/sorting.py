"""Results lie in the order that they came in, so they are merge-sorted on disk."""

import math
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

_RUN_BYTES = 16 * 2**20
_PIECE_BYTES = 2**18  # A merge holds one piece of each run whose rows it has reached.
_MERGED_BYTES = 8 * 2**20


def pieces(table: pa.Table, size: int) -> Iterator[pa.Table]:
    """Slices of about `size` bytes, on average."""
    step = max(1, table.num_rows * size // max(table.nbytes, 1))
    return (table.slice(start, step) for start in range(0, table.num_rows, step))


class Sorted:
    """Tables of one schema, by their first two columns, which hold whole numbers."""

    def __init__(self, file: IO[bytes], schema: pa.Schema) -> None:
        self._file, self.schema = file, schema
        self._order = [(name, "ascending") for name in schema.names[:2]]
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._pieces: list[tuple[float, int, int]] = []  # each one's first key, offset and size

    def add(self, table: pa.Table) -> None:
        self._held.append(table)
        self._held_bytes += table.nbytes
        if self._held_bytes >= _RUN_BYTES:
            self._write_run()

    def _write_run(self) -> None:
        if not self._held:
            return
        run = pa.concat_tables(self._held).sort_by(self._order).combine_chunks()
        self._held, self._held_bytes = [], 0
        for piece in pieces(run, _PIECE_BYTES):
            for batch in piece.to_batches():
                first, offset = batch[0][0].as_py(), self._file.tell()
                self._pieces.append((first, offset, self._file.write(batch.serialize())))

    def __iter__(self) -> Iterator[pa.Table]:
        """It may be read more than once, but nothing may be added after that."""
        self._write_run()
        self._pieces.sort()
        following = [*(first for first, _, _ in self._pieces[1:]), math.inf]
        held, fresh = [], 0
        for (_, offset, size), bound in zip(self._pieces, following, strict=False):
            self._file.seek(offset)
            held.append(pa.ipc.read_record_batch(self._file.read(size), self.schema))
            if (fresh := fresh + size) >= _MERGED_BYTES or bound == math.inf:
                table = pa.Table.from_batches(held).sort_by(self._order)
                ready = pc.sum(pc.less(table[0], bound)).as_py()
                held, fresh = table.slice(ready).to_batches(), 0
                if ready:
                    yield table.slice(0, ready)
