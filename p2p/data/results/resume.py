"""What an interrupted run has finished, read from its results file and its `.pending` file."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


class Earlier:
    """Error records, and requests that lack a line, do not count. No result stays in memory."""

    def __init__(
        self,
        requests: Sequence[Request],
        path: Path,
        journal: Path,
        origin_id: str,
        missing_record: Path | None,
    ) -> None:
        self._requests, self._paths = requests, (path, journal)
        self._origin_id, self._missing_record = origin_id, missing_record
        keys = np.fromiter((_key(request.id) for request in requests), np.int64, len(requests))
        self._by_key = np.argsort(keys)
        self._keys = keys[self._by_key]
        self.has_unmarked = False
        # A hash of each position's result, or 0.
        self.marks = array("q", [0]) * len(requests)
        # The first `count` requests fill the first `size` bytes of the results file.
        self.count = self.size = 0
        for result in self._results():
            mark = hash(result.data) or 1
            if self.marks[result.position] not in (0, mark):
                first = next(each for each in self._results() if each.position == result.position)
                raise P2PError(
                    f"{result.where}: the id {v.show(requests[result.position].id)} has another "
                    f"result already, in {first.where}. Remove one of them."
                )
            self.marks[result.position] = mark
            if (result.position, result.offset) == (self.count, self.size):
                self.count, self.size = self.count + 1, self.size + len(result.data)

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
            if journal.exists():
                yield from self._results_in(journal, 0)
        except OSError as error:
            raise P2PError(f"cannot read {path} to resume: {error.strerror}.") from None

    def _results_in(self, path: Path, end: int) -> Iterator[_Result]:
        begun: dict[tuple[int, int], dict[int, tuple[Any, bytes, str]]] = {}
        with path.open("rb") as file:
            file.seek(end)
            for number, (line, record) in enumerate(disk.read_lines(file, _decode), 1):
                end, where = end + len(line), f"{path} line {number}"
                if record is None:
                    continue
                with v.located(where):
                    if not completions.is_answer(record):
                        continue
                    position = self._position(record)
                lines = begun.setdefault((position, record["n"]), {})
                lines.pop(record["index"], None)
                lines[record["index"]] = record, line, where
                if len(lines) == record["n"]:
                    del begun[position, record["n"]]
                    data = "".join(json_line(lines[i][0]) + "\n" for i in sorted(lines)).encode()
                    _, as_saved, places = zip(*lines.values(), strict=True)
                    stands = path == self._paths[0] and data == b"".join(as_saved)
                    yield _Result(position, data, places[0], end - len(data) if stands else None)

    def _position(self, record: dict[str, Any]) -> int:
        key = _key(record["id"])
        at = self._keys.searchsorted(key)
        if at == len(self._keys) or self._keys[at] != key:
            raise completions.stranger(record)
        position = int(self._by_key[at])
        request = self._requests[position]
        completions.check_answers(record, request, self._origin_id, self._missing_record)
        self.has_unmarked |= "origin" not in record
        return position


def _key(id: str | int) -> int:
    return hash(repr(id))


def _decode(line: bytes) -> Any:
    return json.loads(line.decode()) or {}
