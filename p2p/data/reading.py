"""One record as a row: its id, what it asks for, and the hash by which its result is known."""

from hashlib import blake2b
from typing import Any

import msgspec

from p2p.data.bodies import Bodies, Meaning, UsedColumns
from p2p.data.cells import without_padding
from p2p.data.function import UserFunction
from p2p.data.layout import Layout
from p2p.data.source import Source
from p2p.data.spec import Data
from p2p.data.values import TOO_DEEP, BadValue

_in_order = msgspec.json.Encoder(enc_hook=str).encode
_sorted = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


class Reading(msgspec.Struct):
    id: str | int | None  # None: a problem left the row no id
    is_named: bool = False  # the id is the row's own, and not its position
    hash: int = 0
    row: dict[str, Any] = {}
    meaning: Meaning | None = None  # None with a function, which has yet to make it
    problem: str | None = None


class Reader:
    """Stored results depend on these hashes, so what goes into one may never change.

    A function may be slow, or draw lots, so the row that it takes stands for its request.
    """

    def __init__(
        self, data: Data, source: Source, layout: Layout, function: UserFunction | None
    ) -> None:
        self._source, self._layout, self._function = source, layout, function
        self.bodies = Bodies(data, layout)
        self.columns = None if function else UsedColumns(data, layout)

    def read(self, raw: Any, position: int) -> Reading:
        layout, function, padded = self._layout, self._function, self._source.pads_with_nulls(raw)
        found = Reading(position if layout.id_column is None else None)
        try:
            row = self._source.parse(raw)
            if function:
                found.hash = _hash(_pairs(without_padding(row) if padded else row))
            found.row = row = function(row) if function and layout.function_makes_ids else row
            if found.id is None:
                own = layout.id_of(row)
                found.id, found.is_named = position if own is None else own, own is not None
            if not function:
                found.meaning = meaning = self.bodies.read(row, padded)
                found.hash = _hash(_request(str(found.id) if found.is_named else None, meaning))
        except (BadValue, RecursionError) as problem:
            found.problem = str(problem) if isinstance(problem, BadValue) else TOO_DEEP
            # Its error record names its line, and so holds only while it stays there.
            found.hash = found.hash or _hash(ascii((position, found.id, found.problem)).encode())
        return found

    def finish(self, found: Reading, raw: Any) -> Meaning:
        """Calls the function, if that is still to do. Raises BadValue."""
        if found.meaning:
            return found.meaning
        if self._function and not self._layout.function_makes_ids:
            found.row = self._function(found.row)
        return self.bodies.read(found.row, self._source.pads_with_nulls(raw))


def _request(own: str | None, meaning: Meaning) -> bytes:
    """The order of a message's keys means nothing, while a schema's decides the answer."""
    try:
        asked = _sorted((own, meaning.path, meaning.input))
    except (TypeError, ValueError):
        asked = ascii((own, meaning.path, meaning.input)).encode()
    if meaning.values or meaning.others:
        asked += _pairs({k: v for k, v in meaning.others.items() if k != "model"} | meaning.values)
    return asked


def _pairs(values: dict[str, Any]) -> bytes:
    pairs = sorted(pair for pair in values.items() if pair[1] is not None)
    try:
        return _in_order(pairs) if pairs else b""
    except (TypeError, ValueError):
        return ascii(pairs).encode()


def _hash(content: bytes) -> int:
    """Never 0, and with room in 63 bits to count on from it for rows that are the same."""
    return (int.from_bytes(blake2b(content, digest_size=8).digest()) >> 2) + 1
