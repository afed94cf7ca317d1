"""One pass over the whole input, and the file that saves other workers from repeating it."""

import logging
from bisect import bisect_left
from pathlib import Path

import msgspec

from p2p import files
from p2p.data.function import UserFunction
from p2p.data.layout import Layout, find_layout
from p2p.data.reading import Reader
from p2p.data.source import Mark, Source
from p2p.data.spec import Data
from p2p.data.values import MAX_INT
from p2p.errors import P2PError

log = logging.getLogger(__name__)

VERSION = 3
_MAX_PROBLEMS = 5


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
    recut: str | None  # the first line that version 1 found other rows in
    problems: list[str]  # the first few, each with its place
    problem_count: int
    # Of each row in the sample: what its result is known by, which no other row has; and a hash of
    # its id, or -1 - position where it has none of its own.
    keys: bytes
    names: bytes

    def first_with_same_id(self, position: int) -> int | None:
        repeats = memoryview(self.repeats).cast("q")
        at = bisect_left(repeats, position)
        found = at < len(repeats) and repeats[at] == position
        return memoryview(self.firsts).cast("q")[at] if found else None


def scan(data: Data, source: Source, function: UserFunction | None, key: str) -> Scan:
    from p2p.data.tally import Tally, draw

    layout = find_layout(data, source, function)
    reader, tally = Reader(data, source, layout, function), Tally(data.server is None)
    # Taken first, so that a change during the scan shows as a change.
    content_digest = source.content_digest()
    marks, problems, problem_count, ids_are_numbers = [Mark()], [], 0, True
    for position, (number, raw) in enumerate(source.read(Mark(), reader.columns, marks)):
        tally.add(found := reader.read(raw, position), number)
        problem = found.problem
        if data.server and (meaning := found.meaning) and meaning.values:
            problem = reader.bodies.problem_with_values(meaning)
        if problem and (problem_count := problem_count + 1) <= _MAX_PROBLEMS:
            problems.append(f"{source.place(number)}: {problem}")
        if isinstance(own := found.id, str) or (own and abs(own) > MAX_INT):
            ids_are_numbers = False
    keys, names, repeats = tally.finish()
    for number, first in zip(repeats.numbers[:_MAX_PROBLEMS], repeats.firsts, strict=False):
        problems.append(f"{source.place(number)}: its id is already that of {source.place(first)}.")
    sample = draw(len(keys), data.num_samples, data.sample_seed)
    chosen = slice(None) if sample is None else sample
    return Scan(
        VERSION,
        key,
        content_digest=content_digest,
        layout=layout,
        rows=len(keys),
        ids_are_numbers=ids_are_numbers,
        marks=marks,
        repeats=repeats.positions.tobytes(),
        firsts=repeats.firsts.tobytes(),
        sample=None if sample is None else sample.tobytes(),
        recut=source.recut,
        problems=problems[:_MAX_PROBLEMS],
        problem_count=problem_count + len(repeats.positions),
        keys=keys[chosen].tobytes(),
        names=names[chosen].tobytes(),
    )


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
