"""What an interrupted run has finished, read from its results file and the files beside it."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from p2p.data import values as v
from p2p.data.escaping import json_line
from p2p.data.prompts import Request
from p2p.data.results import completions, disk
from p2p.errors import P2PError


@dataclass(frozen=True)
class _Result:
    position: int
    data: bytes  # as a run writes it, however the file was saved since
    where: str
    offset: int | None  # where it stands in the results file, if it is just as a run writes it
    was_set_aside: bool


class Earlier:
    """Error records, and requests that lack a line, do not count. No result stays in memory.

    Nor does an answer whose row has changed or gone, unless none is left: those are other prompts.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        path: Path,
        journal: Path,
        superseded: Path,
        origin_id: str,
        missing_record: Path | None,
    ) -> None:
        self._requests, self._paths = requests, (path, journal)
        self._superseded = superseded
        self._origin_id, self._missing_record = origin_id, missing_record
        keys = np.fromiter((_key(request.id) for request in requests), np.int64, len(requests))
        self._by_key = np.argsort(keys)
        self._keys = keys[self._by_key]
        self.has_unmarked = False
        # A hash of each position's result, or 0.
        self.marks = array("q", [0]) * len(requests)
        # The first `count` requests fill the first `size` bytes of the results file.
        self.count = self.size = 0
        self._is_changed = bytearray(len(requests))
        self.first_stale: str | None = None  # why it is
        for result in self._results():
            mark = hash(result.data) or 1
            if result.was_set_aside and self.marks[result.position]:
                continue
            if self.marks[result.position] not in (0, mark):
                first = next(each for each in self._results() if each.position == result.position)
                raise P2PError(
                    f"{result.where}: the id {v.show(requests[result.position].id)} has another "
                    f"result already, in {first.where}. Remove one of them."
                )
            self.marks[result.position] = mark
            if (result.position, result.offset) == (self.count, self.size):
                self.count, self.size = self.count + 1, self.size + len(result.data)
        if self.first_stale and not any(self.marks):
            raise P2PError(self.first_stale)

    @property
    def changed(self) -> int:
        """How many requests have only an answer to what their row was before."""
        return sum(not mark for mark in compress(self.marks, self._is_changed))

    def stale(self) -> Iterator[bytes]:
        """The lines that answer no request, and are not yet set aside."""
        for path in filter(Path.exists, self._paths):
            for _, record, _, position in self._answers_in(path, 0):
                if position is None:
                    yield (json_line(record) + "\n").encode()

    def out_of_place(self) -> Iterator[tuple[int, bytes]]:
        """Each result but the first `count`, once."""
        given = bytearray(len(self.marks))
        for result in self._results(skip_bytes=self.size):
            if result.position >= self.count and not given[result.position]:
                given[result.position] = 1
                yield result.position, result.data

    def _results(self, skip_bytes: int = 0) -> Iterator[_Result]:
        path, journal = self._paths
        try:
            yield from self._results_in(path, skip_bytes)
            for beside in filter(Path.exists, (journal, self._superseded)):
                yield from self._results_in(beside, 0)
        except OSError as error:
            raise P2PError(f"cannot read {path} to resume: {error.strerror}.") from None

    def _results_in(self, path: Path, start: int) -> Iterator[_Result]:
        begun: dict[tuple[int, int], dict[int, tuple[Any, bytes, str]]] = {}
        for line, record, (where, end), position in self._answers_in(path, start):
            if position is None:
                continue
            lines = begun.setdefault((position, record["n"]), {})
            lines.pop(record["index"], None)
            lines[record["index"]] = record, line, where
            if len(lines) == record["n"]:
                del begun[position, record["n"]]
                data = "".join(json_line(lines[i][0]) + "\n" for i in sorted(lines)).encode()
                _, as_saved, places = zip(*lines.values(), strict=True)
                stands = path == self._paths[0] and data == b"".join(as_saved)
                offset = end - len(data) if stands else None
                yield _Result(position, data, places[0], offset, path == self._superseded)

    def _answers_in(
        self, path: Path, end: int
    ) -> Iterator[tuple[bytes, Any, tuple[str, int], int | None]]:
        """Each line, its record, its place and end, and the position of the request it answers."""
        with path.open("rb") as file:
            file.seek(end)
            for number, (line, record) in enumerate(disk.read_lines(file, _decode), 1):
                end, where = end + len(line), f"{path} line {number}"
                with v.located(where):
                    if record is None or not completions.is_answer(record):
                        continue
                    position = self._position(record["id"])
                    request = None if position is None else self._requests[position]
                    why = completions.mismatch(
                        record, request, self._origin_id, self._missing_record
                    )
                if request and not why:
                    self.has_unmarked |= "origin" not in record
                    yield line, completions.with_extra(record, request), (where, end), position
                    continue
                if position is not None:
                    self._is_changed[position] = 1
                if path != self._superseded:
                    self.first_stale = self.first_stale or f"{where}: {why}"
                yield line, record, (where, end), None

    def _position(self, id: str | int) -> int | None:
        at = self._keys.searchsorted(key := _key(id))
        return int(self._by_key[at]) if at < len(self._keys) and self._keys[at] == key else None


def _key(id: str | int) -> int:
    return hash(repr(id))


def _decode(line: bytes) -> Any:
    return json.loads(line.decode()) or {}
