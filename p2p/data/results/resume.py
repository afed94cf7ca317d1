"""What an interrupted run has finished, read from its results file and its `.pending` file."""

import codecs
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from p2p.data import values as v
from p2p.data.escaping import json_line
from p2p.data.prompts import Request
from p2p.data.results.records import is_error, owner
from p2p.errors import P2PError

_RECORD_START = b'{"id": '


@dataclass
class Earlier:
    """Finished results. Error records and requests that lack a line do not count."""

    # The first `count` requests fill the first `size` bytes of the results file, as they should.
    count: int = 0
    size: int = 0
    # The lines of the other requests, by position.
    ahead: dict[int, bytes] = field(default_factory=dict)
    # Those among them that the `.pending` file lacks.
    unsaved: set[int] = field(default_factory=set)
    # Where the last whole result ends in the `.pending` file.
    pending_size: int = 0

    def holds(self, position: int) -> bool:
        return position < self.count or position in self.ahead


@dataclass(frozen=True)
class _Line:
    where: str
    record: Any
    raw: bytes
    end: int


@dataclass(frozen=True)
class _Result:
    position: int
    data: bytes  # as a run writes it, however the file was saved since
    lines: list[_Line]  # as the file has them

    def stands_at(self, offset: int) -> bool:
        as_written = self.data == b"".join(line.raw for line in self.lines)
        return as_written and self.lines[-1].end == offset + len(self.data)


def read_earlier(requests: Sequence[Request], path: Path, pending_path: Path) -> Earlier:
    earlier = Earlier()
    seen: dict[int, tuple[int, str]] = {}

    def is_new(result: _Result) -> bool:
        mine = (hash(result.data), result.lines[0].where)
        first = seen.setdefault(result.position, mine)
        if first[0] != mine[0]:
            raise P2PError(
                f"{mine[1]}: the id {v.show(requests[result.position].id)} has another result "
                f"already, in {first[1]}. Remove one of them."
            )
        return first is mine

    for result in filter(is_new, _results(requests, path)):
        if result.position == earlier.count and result.stands_at(earlier.size):
            earlier.count += 1
            earlier.size += len(result.data)
        else:
            earlier.ahead[result.position] = result.data
            earlier.unsaved.add(result.position)
    for result in _results(requests, pending_path):
        if is_new(result):
            earlier.ahead[result.position] = result.data
        earlier.unsaved.discard(result.position)
        earlier.pending_size = result.lines[-1].end
    return earlier


def _results(requests: Sequence[Request], path: Path) -> Iterator[_Result]:
    by_id = {request.id: request for request in requests}
    positions = {request.id: position for position, request in enumerate(requests)}
    begun: dict[tuple[int, int], dict[int, _Line]] = {}
    for line in _lines(path):
        with v.located(line.where):
            position = positions[owner(line.record, by_id).id]
        if is_error(line.record):
            continue
        key = (position, line.record["n"])
        lines = begun.setdefault(key, {})
        lines.pop(line.record["index"], None)
        lines[line.record["index"]] = line
        if len(lines) == line.record["n"]:
            del begun[key]
            text = "".join(json_line(lines[index].record) + "\n" for index in sorted(lines))
            yield _Result(position, text.encode(), list(lines.values()))


def _lines(path: Path) -> Iterator[_Line]:
    """Every line but blank ones, and a last one that was cut short."""
    end = 0
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            end += len(raw)
            # A power cut can leave zeros at the end of a file.
            data = raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\0").strip()
            if not data:
                continue
            where = f"{path} line {number}"
            try:
                record = json.loads(data.decode())
            except (ValueError, RecursionError) as error:
                if not raw.endswith(b"\n") and _is_cut_short(data, error):
                    return
                raise P2PError(
                    f"{where}: not a result, which is one line of JSON in UTF-8. Remove the line, "
                    "or choose another --output-file."
                ) from None
            yield _Line(where, record, raw, end)


def _is_cut_short(data: bytes, error: Exception) -> bool:
    """Whether a line that is no JSON is the start of one record, and so holds nothing to keep."""
    has_whole_value = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
    return _RECORD_START.startswith(data[: len(_RECORD_START)]) and not has_whole_value
