"""Joins a batch's answers to their input rows."""

import gc
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from p2p.batch.export import tables
from p2p.batch.export.answers import Answers, Counts
from p2p.batch.export.choices import Shape
from p2p.batch.export.tables import Format, Joined, Row
from p2p.batch.folders import Batch
from p2p.batch.worker.part import layout_of
from p2p.errors import P2PError
from p2p.shards.files import disk_errors

_INPUT_BYTES = 8 * 2**20  # at a time, as JSON
_YOUNG_OBJECTS = 200_000  # At Python's 700, the collector walks each batch of rows many times.


@disk_errors()
def export(batch: Batch, path: Path, kind: Format, shape: Shape, with_input: bool) -> Counts:
    path = path.resolve()
    batch.check_export(path)
    if path.is_dir():
        raise P2PError(f"{path} is a folder. Give --output a file's name.")
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    with batch.current() as (ledger, jobs), ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_YOUNG_OBJECTS)
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.callback(draft.unlink, missing_ok=True)
        spool = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
        answers = Answers(ledger, [*map(layout_of, jobs)], jobs[0].replicate, spool)

        def joined() -> Iterator[Joined]:
            if not with_input:
                return (([{}] * len(at), table) for at, table in answers.tables(shape))
            return _joined(ledger.rows.originals(), answers.tables(shape))

        tables.write(draft, kind, joined)
        draft.replace(path)
    return answers.counts


def _joined(
    originals: Iterator[tuple[int, Row]], answers: Iterable[tuple[list[int], pa.Table]]
) -> Iterator[Joined]:
    at, row = -1, Row()
    for indexes, table in answers:
        rows, start, size = list[Row](), 0, 0
        for index in indexes:
            if size > _INPUT_BYTES:
                yield rows, table.slice(start, len(rows))
                rows, start, size = [], start + len(rows), 0
            while at < index:
                at, row = next(originals)
            rows.append(row)
            size += len(tables.encode(row))
        yield rows, table.slice(start)
    for _ in originals:  # At its end, the reader checks that the input stood still.
        pass
