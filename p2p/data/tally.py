"""What a scan notes of every row, in a few dozen bytes each."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from p2p.data.reading import Reading
from p2p.data.values import MAX_INT


class Repeats(NamedTuple):
    """The rows whose id an earlier row has."""

    positions: np.ndarray  # ascending
    numbers: np.ndarray  # of their records
    firsts: np.ndarray  # the number of that earlier record


class Tally:
    """95 bits stand for an id, so that memory does not depend on how long ids are."""

    def __init__(self, tells_types_apart: bool) -> None:
        self._spell = repr if tells_types_apart else str
        self._hashes, self._numbers = array("q"), array("q")
        self._names, self._checks, self._unnamed = bytearray(), bytearray(), bytearray()

    def add(self, found: Reading, number: int) -> None:
        spelt = f"at {len(self._hashes)}" if found.id is None else f"id {self._spell(found.id)}"
        digest = blake2b(spelt.encode(), digest_size=12).digest()
        self._names += digest[:8]
        self._checks += digest[8:]
        self._unnamed.append(not found.is_named)
        self._hashes.append(found.hash)
        self._numbers.append(number)

    def finish(self) -> tuple[np.ndarray, np.ndarray, Repeats]:
        """Each row's key and name, as `Scan` has them. It uses the tally up."""
        keys, names = np.frombuffer(self._hashes, np.int64), np.frombuffer(self._names, np.int64)
        names &= MAX_INT
        repeats, is_unnamed = self._repeats(names), np.frombuffer(self._unnamed, bool)
        del self._checks, self._numbers
        keys[repeats.positions], is_unnamed[repeats.positions] = repeats.positions + 1, True
        names[is_unnamed] = -1 - np.flatnonzero(is_unnamed)
        later, _, counts = _twins(keys)
        keys[later] += counts
        return keys, names, repeats

    def _repeats(self, names: np.ndarray) -> Repeats:
        checks, numbers = np.frombuffer(self._checks, "i4"), np.frombuffer(self._numbers, "i8")
        later, first, _ = _twins(names)
        same = np.flatnonzero(checks[later] == checks[first])
        same = same[np.argsort(later[same])]
        return Repeats(later[same], numbers[later[same]], numbers[first[same]])


def _twins(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where a value stands that came before, where it first did, and how often since."""
    ordered = np.sort(values)
    later = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    first = ordered.searchsorted(ordered[later])
    del ordered
    order = np.argsort(values, kind="stable") if len(later) else later
    return order[later], order[first], later - first


def draw(rows: int, size: int | None, seed: int) -> np.ndarray | None:
    """The rows with the lowest lots. NumPy keeps a bit generator's stream across its releases."""
    if size is None or size >= rows:
        return None
    lots = np.random.PCG64(seed % 2**64).random_raw(rows)
    return np.sort(np.argpartition(lots, size)[:size]).astype(np.int64)
