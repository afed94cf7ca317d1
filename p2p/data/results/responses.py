"""A row's result, and its line in OpenAI's batch format."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, BinaryIO

import msgspec

from p2p.data.results import disk

_ID_PREFIX = "batch_req_"
# JSON allows these inside a string, and Python's `splitlines` ends a line at each.
_LINE_ENDS = {char.encode(): f"\\u{ord(char):04x}".encode() for char in "\x85\u2028\u2029"}


class Counts(msgspec.Struct, omit_defaults=True):
    """Kept with each result, so that totals can be made again without a tokenizer."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    answer_tokens: int = 0  # the completion without its reasoning
    estimated: bool = False  # answer_tokens is the answer's share of the characters
    cut_off: bool = False


class Response(msgspec.Struct):
    status_code: int
    request_id: Any = None
    body: Any = None


@dataclass(slots=True)
class Result:
    """It has a response or an error, and never both."""

    index: int
    id: str | int | None
    response: dict[str, Any] | None
    error: dict[str, Any] | None  # code, message, status_code
    counts: Counts
    refusal: Response | None = None  # with an error: what the server itself said, if anything
    key: int = 0  # its row's; 0 in a result from before there were keys
    # Of a function that asks: what it returned, and each request with its response.
    output: dict[str, Any] | None = None
    turns: list[dict[str, Any]] | None = None


class Fate(Enum):
    """What becomes of a stored result when its part is taken up again."""

    KEEP = auto()
    RESTATE = auto()  # with its row's new index or id
    DROP = auto()
    SET_ASIDE = auto()


class Seen:
    """A set of row indices, at a byte each."""

    def __init__(self) -> None:
        self._marks = bytearray()

    def __contains__(self, index: int) -> bool:
        return index < len(self._marks) and self._marks[index] == 1

    def marks(self, size: int) -> bytes:
        return bytes(self._marks[:size]).ljust(size, b"\0")

    def add(self, index: int) -> bool:
        """Whether it is new."""
        if index >= len(self._marks):
            self._marks += bytes(index + 2**16 - len(self._marks))
        is_new, self._marks[index] = not self._marks[index], 1
        return is_new


class _Line(msgspec.Struct, omit_defaults=True):
    id: str
    custom_id: str | int | None
    response: Response | None
    error: dict[str, Any] | None
    counts: Counts
    key: str = ""  # in hex, since many readers of JSON round a large number
    output: dict[str, Any] | None = None
    turns: list[dict[str, Any]] | None = None


_decode = msgspec.json.Decoder(_Line).decode


def failure(
    index: int, id: str | int | None, code: str, message: str, refusal: Response | None = None
) -> Result:
    error = {"code": code, "message": message, "status_code": refusal and refusal.status_code}
    return Result(index, id, None, error, Counts(), refusal)


def to_line(result: Result) -> bytes:
    response = result.refusal
    if result.response is not None:
        response = Response(200, result.response.get("id"), result.response)
    name, key = f"{_ID_PREFIX}{result.index}", f"{result.key:016x}" if result.key else ""
    told = (response, result.error, result.counts, key, result.output, result.turns)
    line = msgspec.json.encode(_Line(name, result.id, *told))
    if not line.isascii():
        for char, escaped in _LINE_ENDS.items():
            line = line.replace(char, escaped)
    return line + b"\n"


def from_lines(file: BinaryIO) -> Iterator[tuple[bytes, Result | None]]:
    return disk.read_lines(file, from_line)


def from_line(text: bytes) -> Result:
    line = _decode(text)
    index, key = int(line.id.removeprefix(_ID_PREFIX)), int(line.key or "0", 16)
    if not (0 <= index < 2**33 and 0 <= key < 2**63):
        raise ValueError
    if line.error is not None:
        body, refusal = None, line.response
    elif line.response and isinstance(line.response.body, dict):
        body, refusal = line.response.body, None
    else:
        raise ValueError
    told = (body, line.error, line.counts, refusal, key, line.output, line.turns)
    return Result(index, line.custom_id, *told)
