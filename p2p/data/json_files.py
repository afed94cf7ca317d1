"""JSON Lines, and JSON whose rows span lines or stand in an array."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from p2p.data import values as v
from p2p.data.prompt_rows import MAX_DEPTH, MAX_ROW_CHARS
from p2p.data.source import MARK_EVERY, Mark, Record
from p2p.data.text import BLANK, TOO_LONG, TextSource, check_characters, finish_line
from p2p.data.values import BadValue
from p2p.errors import P2PError

TOO_DEEP = f"the row nests more than {MAX_DEPTH} levels deep."

_SPANS_LINES = re.compile(r"\[\s*([{\"]|\]\s*\Z)|\{[ \t]*\n\s*\"")
_BETWEEN_ROWS = re.compile(f"[{BLANK},\\[\\]]*")
_decode = msgspec.json.Decoder().decode


def open_json(path: Path, encoding: str | None) -> TextSource:
    lines = JsonLines(path, encoding)
    with lines.open() as file:
        start = file.read(4096).lstrip(BLANK)
    return JsonValues(path, encoding) if _SPANS_LINES.match(start) else lines


class JsonLines(TextSource):
    def read(
        self, start: Mark, columns: Collection[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position, number, offset = start
        with self.open() as file:
            if offset:
                file.seek(int(offset))
            while line := file.readline(MAX_ROW_CHARS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARS:
                    finish_line(file, line)
                elif not (line := line.strip(BLANK)):
                    continue
                yield number, line
                position += 1
                if marks is not None and not position % MARK_EVERY and self.seeks:
                    marks.append(Mark(position, number, str(file.tell())))

    def parse(self, raw: str) -> dict[str, Any]:
        if len(raw) > MAX_ROW_CHARS:
            raise BadValue(TOO_LONG)
        row = parse_json(raw)
        if type(row) is dict:
            return row
        if type(row) is str:
            return {"prompt": row}
        raise BadValue(f'a row must be an object such as {{"prompt": "..."}}, not {v.show(row)}.')


class JsonValues(JsonLines):
    """Nothing shows where the row after a broken one starts, so one of those spoils the file."""

    def read(
        self, start: Mark, columns: Collection[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        find_end = json.JSONDecoder(parse_int=str, strict=False).raw_decode
        text, offset, line, open_arrays = "", 0, 1, 0
        with self.open() as file:
            while True:
                gap = _BETWEEN_ROWS.match(text, offset)
                assert gap
                offset, line = gap.end(), line + gap[0].count("\n")
                open_arrays += gap[0].count("[") - gap[0].count("]")
                try:
                    end = find_end(text, offset)[1]
                except RecursionError:
                    raise self._broken(line, TOO_DEEP) from None
                except json.JSONDecodeError as error:
                    held = len(text) - offset
                    if held <= MAX_ROW_CHARS and (more := file.read(max(held, 1 << 18))):
                        text, offset = text[offset:] + more, 0
                        continue
                    if held:
                        line += text.count("\n", offset, error.pos)
                        raise self._broken(line, f"broken JSON ({error.msg}).") from None
                    if open_arrays > 0:
                        raise self._broken(line, 'the array has no closing "]".') from None
                    return
                yield line, text[offset:end]
                offset, line = end, line + text.count("\n", offset, end)

    def _broken(self, line: int, problem: str) -> P2PError:
        return P2PError(f"{self.place(line)}: {problem} Mend it, or write one row a line.")


def parse_json(text: str) -> Any:
    try:
        try:
            value = _decode(text)
        except (msgspec.DecodeError, UnicodeError):
            value = _parse_slowly(text)
    except RecursionError:
        raise BadValue(TOO_DEEP) from None
    if len(text) > 2 * MAX_DEPTH and text.count("{") + text.count("[") > MAX_DEPTH:
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    if isinstance(value, dict | list):
        deque(v.leaves("the row", value, MAX_DEPTH), maxlen=0)


def _parse_slowly(text: str) -> Any:
    """Takes the NaN that Python writes for a missing value, and can say what else is wrong."""
    check_characters(text)
    try:
        value = json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise BadValue(f"broken JSON at column {error.pos + 1}: {cause}.") from None
    except ValueError:
        raise BadValue("a number has too many digits. Put it in quotes.") from None
    check_characters(json.dumps(value, ensure_ascii=False))
    return value
