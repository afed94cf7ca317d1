"""One pass over the whole input, and the file that saves other workers from repeating it."""

import logging
from array import array
from bisect import bisect_left
from contextlib import suppress
from copy import deepcopy
from hashlib import blake2b
from pathlib import Path

import msgspec

from p2p import files
from p2p.data import misread
from p2p.data.bodies import UsedColumns
from p2p.data.function import UserFunction
from p2p.data.layout import Layout, find_layout
from p2p.data.source import Mark, Source
from p2p.data.spec import Data
from p2p.data.values import MAX_INT, BadValue
from p2p.errors import P2PError

log = logging.getLogger(__name__)

VERSION = 2
_TRIAL_CALLS = 10


class _Header(msgspec.Struct):
    version: int
    key: str = ""  # a digest of all that the scan depends on


class Scan(_Header, kw_only=True):
    """Lists that may be as long as the input are packed as 64-bit numbers."""

    content_digest: str
    layout: Layout
    rows: int
    ids_are_numbers: bool
    marks: list[Mark]
    repeats: bytes  # ascending positions of the rows whose id an earlier row has
    firsts: bytes  # for each of those, the number of that earlier record
    sample: bytes | None  # ascending positions
    misread: str | None  # the first thing that version 1 made another request of
    recut: str | None  # the first line that it found other rows in

    def first_with_same_id(self, position: int) -> int | None:
        repeats = memoryview(self.repeats).cast("q")
        at = bisect_left(repeats, position)
        found = at < len(repeats) and repeats[at] == position
        return memoryview(self.firsts).cast("q")[at] if found else None


def scan(data: Data, source: Source, function: UserFunction | None, key: str) -> Scan:
    layout = find_layout(data, source, function)
    maker = function if layout.function_makes_ids else None
    # Taken first, so that a change during the scan shows as a change.
    content_digest = source.content_digest()
    marks = [Mark()]
    digests, positions, numbers = bytearray(), array("q"), array("q")
    rows, ids_are_numbers, is_named = 0, True, data.input_column is not None
    wrong, spell = None, repr if data.server is None else str
    columns = None if function else UsedColumns(data, layout)
    for rows, (number, raw) in enumerate(source.read(Mark(), columns, marks), 1):
        try:
            row = source.parse(raw)
            if data.server and not wrong and (not function or rows <= _TRIAL_CALLS):
                with suppress(BadValue):
                    sent = function(deepcopy(row)) if function else row
                    found = misread.in_row(sent, layout, is_named, source.pads_with_nulls(raw))
                    wrong = found and f"{found} of {source.place(number)}"
            if layout.id_column is None:
                continue
            own = layout.id_of(maker(row) if maker else row, rows - 1)
        except BadValue:
            continue
        if isinstance(own, str) or abs(own) > MAX_INT:
            ids_are_numbers = False
        # 128 bits stand for the id, so that memory does not depend on how long ids are.
        digests += blake2b(spell(own).encode(), digest_size=16).digest()
        positions.append(rows - 1)
        numbers.append(number)
    repeats, firsts = _find_repeats(digests, positions, numbers)
    return Scan(
        VERSION,
        key,
        content_digest=content_digest,
        layout=layout,
        rows=rows,
        ids_are_numbers=ids_are_numbers,
        marks=marks,
        repeats=repeats,
        firsts=firsts,
        sample=_draw(rows, data.num_samples, data.sample_seed),
        misread=wrong,
        recut=source.recut,
    )


def _find_repeats(digests: bytearray, positions: array, numbers: array) -> tuple[bytes, bytes]:
    import numpy as np

    halves = np.sort(np.frombuffer(digests, np.uint64)[::2])
    if not (halves[1:] == halves[:-1]).any():
        return b"", b""
    _, first, group = np.unique(np.frombuffer(digests, "S16"), True, True)
    first = first[group]
    repeats = first != np.arange(len(first))
    return np.asarray(positions)[repeats].tobytes(), np.asarray(numbers)[first[repeats]].tobytes()


def _draw(rows: int, size: int | None, seed: int) -> bytes | None:
    """The rows with the lowest lots. NumPy keeps a bit generator's stream across its releases."""
    import numpy as np

    if size is None or size >= rows:
        return None
    lots = np.random.PCG64(seed % 2**64).random_raw(rows)
    return np.sort(np.argpartition(lots, size)[:size]).astype(np.int64).tobytes()


def load(path: Path, key: str) -> Scan | None:
    """None if the file is missing, damaged or from other data: a new scan mends all three."""
    try:
        stored = path.read_bytes()
        header = msgspec.msgpack.decode(stored, type=_Header)
        if header.version > VERSION:
            raise P2PError(
                f"{path} has format version {header.version}, and this release reads {VERSION}. "
                "Use the release that wrote it."
            )
        is_current = (header.version, header.key) == (VERSION, key)
        return msgspec.msgpack.decode(stored, type=Scan) if is_current else None
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def save(path: Path, found: Scan) -> None:
    try:
        files.replace(path, msgspec.msgpack.encode(found))
    except P2PError as error:
        log.warning("%s Each worker will scan the input for itself.", error)
