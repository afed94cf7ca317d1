"""Ties stored results to the input as it is now, however its rows have changed or moved.

The ledger lists every row that an output folder has met, and the part that answers it. It only
grows, and a row stays with its part, so a worker never needs another's results.
"""

import math
import zipfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from p2p.data.results import disk, manifest
from p2p.data.results.layout import Layout
from p2p.data.results.origin import BEGUN_IN_VERSION_1, Origin
from p2p.data.results.responses import Result
from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError
from p2p.locks import Lock

VERSION = 1
FIRST, NEW, CHANGED = range(3)  # how a row came: with the first input, or later

# A part gets this many runs of rows, spread over the input: few enough to seek to each, and
# enough to share the work when the input is sorted by length.
_RUNS = 16
_AT_ONCE = 1 << 18


class _Entries(NamedTuple):
    keys: np.ndarray
    names: np.ndarray
    owners: np.ndarray
    kinds: np.ndarray


@dataclass(frozen=True)
class Share:
    """The rows of one part."""

    marks: bytes  # 1 at each one's index
    rows: int


def open_rows(data: Data, layout: Layout, cache: Path | None = None) -> Rows:
    """The rows as this folder means them."""
    earlier = manifest.read(layout)
    if earlier and not earlier.facts.keys().isdisjoint(("input", BEGUN_IN_VERSION_1)):
        data = replace(data, reads_system_column=False)
    return Rows(data, cache or layout.scan)


def facts(rows: Rows, layout: Layout) -> dict[str, str]:
    """What may not change about the rows. Until a folder has a ledger, that is all of them."""
    earlier = manifest.read(layout) or Origin()
    if "input" in earlier.facts and not layout.ledger.exists():
        return rows.fingerprint()
    return rows.settings(earlier.facts)


class Ledger:
    """It writes only in `keep`. With `replicate`, every part has every row."""

    def __init__(self, rows: Rows, layout: Layout, replicate: bool = False) -> None:
        self.rows, self._layout, self._replicate = rows, layout, replicate
        self._finder = _Finder(rows.keys)
        self._keys, self._names = rows.keys.data, rows.names.data
        self._has_file = layout.ledger.exists()
        earlier = manifest.read(layout)
        self._is_begun = earlier is not None
        then = earlier.facts.get("input") if earlier and not self._has_file else None
        if then not in (None, rows.input_digest()):
            raise P2PError(
                f"the input changed since the results in {layout.folder} were begun, by a release "
                "that did not record each row. Put the input back and resume once, even if "
                "nothing is left. From then on its rows may change."
            )

    def indexes(self, keys: np.ndarray, indexes: np.ndarray) -> np.ndarray:
        """The row that each stored result answers, or -1. A result with no key has the key 0."""
        if (is_bare := keys == 0).any():
            first = self._first_keys
            is_bare &= indexes < len(first)
            keys = np.where(is_bare, first.take(indexes, mode="clip"), keys)
        return self._finder.find(keys, indexes)

    def restate(self, result: Result) -> bool:
        """Whether it is current. If so, it now has its row's index and id."""
        index, key = result.index, result.key
        if not key and index < len(self._first_keys):
            key = result.key = self._first_keys.item(index)
        if index >= len(self._keys) or self._keys[index] != key:
            if (index := self._finder.find_one(key)) < 0:
                return False
            result.index = index
        if result.id is not None:
            name = self._names[index]
            result.id = self.rows.id_type(-1 - name if name < 0 else result.id)
        return True

    def share(self, part: int) -> Share:
        if not 0 <= part < self._layout.parts:
            count = self._layout.parts
            raise P2PError(f"there is no part {part} among {count}: parts are numbered from 0.")
        is_own = (self._placed[0] == part) | self._replicate
        return Share(is_own.tobytes(), int(is_own.sum()))

    @cached_property
    def digest(self) -> str:
        """Differs once a row changes or moves."""
        digest = blake3(self.rows.id_type.__name__.encode())
        for values in (self._keys, self._names):
            digest.update(values.cast("B"))
        return digest.hexdigest(8)

    def sizes(self) -> list[int]:
        """How many rows each part has."""
        if self._replicate:
            return [self.rows.total] * self._layout.parts
        return np.bincount(self._placed[0], minlength=self._layout.parts).tolist()

    def kinds(self, marks: np.ndarray) -> list[int]:
        """How many of the marked rows are FIRST, NEW and CHANGED."""
        kinds = self._placed[1][marks]
        return [int((kinds == kind).sum()) for kind in (FIRST, NEW, CHANGED)]

    def keep(self) -> None:
        """Call it before any result is added or moved. Workers take turns."""
        self.rows.save_scan()
        if self._placed[2].any():
            with Lock(self._layout.private / "job.lock", math.inf):
                del self._placed  # Another worker may have added to it meanwhile.
                self._has_file = self._layout.ledger.exists()
                if self._placed[2].any():
                    self._add(*self._placed)
            self._has_file = True
            vars(self).pop("_first_keys", None)

    def _add(self, owners: np.ndarray, kinds: np.ndarray, is_unknown: np.ndarray) -> None:
        added = _Entries(self.rows.keys, self.rows.names, owners, kinds)
        with (
            disk.replacing(self._layout.ledger, self._layout.private / "ledger.draft") as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            _put(archive, "header", np.array([VERSION, self._layout.parts]))
            for name, values in added._asdict().items():
                if len(known := self._read(name)):
                    values = np.concatenate([known, values[is_unknown]])
                _put(archive, name, values)

    @cached_property
    def _first_keys(self) -> np.ndarray:
        """A result that has no key answers the first input, which the ledger begins with."""
        return known if len(known := self._read("keys")) else self.rows.keys

    @cached_property
    def _placed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row: its part, how it came, and whether the ledger lacks it."""
        rows, keys = self.rows, self._read("keys")
        owners, kinds = np.zeros(rows.total, np.int32), np.full(rows.total, FIRST, np.int8)
        is_unknown = is_new = np.ones(rows.total, bool)
        if len(keys):
            at = _Finder(keys).find(rows.keys)
            del keys
            if (is_unknown := at < 0).any():
                at[is_unknown] = self._earlier_selves(at)
            is_new = at < 0
            if is_new.all() and self._is_begun:
                raise P2PError(
                    f"the input has no id and no request in common with the results in "
                    f"{self._layout.folder}. Choose another output folder."
                )
            owners, kinds = self._read("owners")[at], self._read("kinds")[at]
            kinds[is_unknown], kinds[is_new] = CHANGED, NEW
        owners[is_new] = _spread(int(is_new.sum()), self._layout.parts)
        return owners, kinds, is_unknown

    def _earlier_selves(self, at: np.ndarray) -> np.ndarray:
        """For each row with no entry: one with its id, or from its place, that no row has now."""
        names = self._read("names")
        is_gone = np.ones(len(names), bool)
        is_gone[at[at >= 0]] = False
        gone, unknown = np.flatnonzero(is_gone), np.flatnonzero(at < 0)
        finder = _Finder(names[gone])
        found = finder.find(self.rows.names[unknown])
        found = np.where(found < 0, finder.find(-1 - unknown), found)
        return np.append(gone, -1)[found]

    def _read(self, name: str) -> np.ndarray:
        """One array at a time, since each is as long as the input."""
        path = self._layout.ledger
        if not self._has_file:
            return np.empty(0, np.int64)
        try:
            with np.load(path) as arrays:
                version, parts = arrays["header"][:2]
                if version > VERSION:
                    raise P2PError(f"{path} was written by a newer p2p-vllm. Upgrade to read it.")
                # With no results yet, the number of workers may still change.
                return arrays[name] if parts == self._layout.parts else np.empty(0, np.int64)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise P2PError(
                f"cannot read {path}: {error}. If it is damaged, remove it: rows may then go to "
                "other workers, and be answered again."
            ) from None


class _Finder:
    """Where values stand in an array. It is sorted only once one is not where it was expected."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self._values)

    def find(self, wanted: np.ndarray, expected: np.ndarray | None = None) -> np.ndarray:
        """-1 for one that is missing. By default each is expected where it stands in `wanted`."""
        found = np.arange(len(wanted)) if expected is None else expected.astype(np.int64)
        if not len(self._values):
            return np.full_like(found, -1)
        for start in range(0, len(wanted), _AT_ONCE):
            some, places = wanted[start : start + _AT_ONCE], found[start : start + _AT_ONCE]
            places.clip(0, len(self._values) - 1, out=places)
            if (is_elsewhere := self._values[places] != some).any():
                others = some[is_elsewhere]
                at = self._values.searchsorted(others, sorter=self._order)
                at = self._order.take(at, mode="clip")
                places[is_elsewhere] = np.where(self._values[at] == others, at, -1)
        return found

    def find_one(self, wanted: int) -> int:
        at = int(self._values.searchsorted(wanted, sorter=self._order))
        at = self._order.item(min(at, len(self._values) - 1))
        return at if self._values.item(at) == wanted else -1


def _put(archive: zipfile.ZipFile, name: str, values: np.ndarray) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.save(file, values)


def _spread(total: int, parts: int) -> np.ndarray:
    """The part of each of so many rows."""
    owners, each = np.arange(parts, dtype=np.int32), total // parts
    sizes = (each * (run + 1) // _RUNS - each * run // _RUNS for run in range(_RUNS))
    return np.concatenate([*(owners.repeat(size) for size in sizes), owners[: total % parts]])
