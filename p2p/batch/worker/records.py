"""A row's result, and its line in OpenAI's batch format."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec

from p2p.errors import P2PError

_ID_PREFIX = "batch_req_"
# JSON allows these inside a string, and Python's `splitlines` ends a line at each.
_LINE_ENDS = {char.encode(): f"\\u{ord(char):04x}".encode() for char in "\x85\u2028\u2029"}
_HOLE = b"\0" * 4  # what a power cut leaves where data never reached the disk


class Counts(msgspec.Struct, omit_defaults=True):
    """Kept with each result, so that totals can be made again without a tokenizer."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    answer_tokens: int = 0  # the completion without its reasoning
    estimated: bool = False  # answer_tokens is the answer's share of the characters
    cut_off: bool = False


@dataclass(slots=True)
class Result:
    """It has a response or an error, and never both."""

    index: int
    id: str | int | None
    response: dict[str, Any] | None
    error: dict[str, Any] | None  # code, message, status_code
    counts: Counts


class Seen:
    """A set of row indices, at a byte each."""

    def __init__(self) -> None:
        self._marks = bytearray()

    def __contains__(self, index: int) -> bool:
        return index < len(self._marks) and self._marks[index] == 1

    def add(self, index: int) -> bool:
        """Whether it is new."""
        if index >= len(self._marks):
            self._marks += bytes(index + 2**16 - len(self._marks))
        is_new, self._marks[index] = not self._marks[index], 1
        return is_new


class _Response(msgspec.Struct):
    status_code: int
    request_id: Any = None
    body: dict[str, Any] | None = None


class _Line(msgspec.Struct):
    id: str
    custom_id: str | int | None
    response: _Response | None
    error: dict[str, Any] | None
    counts: Counts


_decode = msgspec.json.Decoder(_Line).decode


def failure(index: int, id: str | int | None, code: str, message: str, status: int = 0) -> Result:
    error = {"code": code, "message": message, "status_code": status or None}
    return Result(index, id, None, error, Counts())


def to_line(result: Result) -> bytes:
    response = None
    if result.response is not None:
        response = _Response(200, result.response.get("id"), result.response)
    elif result.error and (status := result.error["status_code"]):
        response = _Response(status, None, {"error": result.error})
    name = f"{_ID_PREFIX}{result.index}"
    line = msgspec.json.encode(_Line(name, result.id, response, result.error, result.counts))
    if not line.isascii():
        for char, escaped in _LINE_ENDS.items():
            line = line.replace(char, escaped)
    return line + b"\n"


def from_lines(file: BinaryIO) -> Iterator[tuple[bytes, Result | None]]:
    """Each line with its result. One that a kill or a power cut spoilt has None."""
    for number, line in enumerate(file, 1):
        try:
            result = _from_line(line.removeprefix(codecs.BOM_UTF8))
        except (ValueError, msgspec.DecodeError, RecursionError):
            is_torn = not line.endswith(b"\n") and b"\r{" not in line
            if not (is_torn or _HOLE in line or line.isspace()):
                raise P2PError(
                    f"{file.name} line {number}: not a result of `p2p batch`, which is one line "
                    "of JSON in UTF-8. Remove the line, and its row runs again."
                ) from None
            result = None
        yield line, result
        if not line.endswith(b"\n"):
            return  # A worker may be writing the rest of it.


def _from_line(text: bytes) -> Result:
    line = _decode(text)
    index = int(line.id.removeprefix(_ID_PREFIX))
    response = line.response.body if line.response and line.error is None else None
    if not 0 <= index < 2**33 or (response is None and line.error is None):
        raise ValueError
    return Result(index, line.custom_id, response, line.error, line.counts)
