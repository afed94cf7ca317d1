"""JSON Lines, and JSON whose rows span lines or stand in an array."""

import json
import re
from collections import Counter, deque
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import msgspec

from p2p.data import values as v
from p2p.data.source import Mark, Record
from p2p.data.text import BLANK, TextSource, check_characters, read_line
from p2p.data.values import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadValue
from p2p.errors import P2PError

_DOCUMENT = re.compile(r"\[\s*([{\"]|\]\s*\Z)|\{[ \t]*\n\s*\"")
_INDENTED = re.compile(r'\{[ \t]*\n\s*"[^\n]*:')
_UNSEEN = "\u200b\x1e"  # a space of no width, and what `jq --seq` puts before a row
_GAP = re.compile(f"[{BLANK}{_UNSEEN}]*")
_DOCUMENT_GAP = re.compile(f"[{BLANK}{_UNSEEN},\\[\\]]*")
_AFTER_A_ROW = re.compile(f"[{BLANK}{_UNSEEN}]*?(\n|\\{{|\\Z)")
_decode = msgspec.json.Decoder().decode
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class Json(TextSource):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        super().__init__(path, name, encoding)
        # In an array or among indented rows, nothing shows where the row after a broken one starts.
        self._is_document = _DOCUMENT.match(self.start().lstrip(BLANK)) is not None
        self._decoder = json.JSONDecoder(parse_int=str, strict=not self._is_document)

    def read(
        self, start: Mark, columns: Container[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position, line, by_line = start.position, start.line + 1, not self._is_document
        text, at, open_arrays = "", 0, 0
        with self.open(start.offset) as file:
            while True:
                if by_line and at == len(text):
                    self.mark(marks, position, line - 1, file)
                    if not (text := read_line(file)):
                        return
                    at = 0
                    if _is_one_value(text):
                        yield line, text
                        position, line, at = position + 1, line + 1, len(text)
                        continue
                gap = (_GAP if by_line else _DOCUMENT_GAP).match(text, at)
                assert gap
                at, line = gap.end(), line + gap[0].count("\n")
                open_arrays += gap[0].count("[") - gap[0].count("]")
                shares_line = gap.start() > 0 and at < len(text) and "\n" not in gap[0]
                if by_line and (shares_line or gap[0].strip(BLANK)):
                    self.recut = self.recut or self.place(line)
                if by_line and at == len(text):
                    continue
                if (end := self._find_end(text, at, line, may_go_on=True)) is None:
                    more = file.read(max(len(text) - at, 1 << 16))
                    if more := more + read_line(file) if by_line else more:
                        text, at = text[at:] + more, 0
                        continue
                    if at == len(text):
                        if open_arrays > 0:
                            raise self._broken(line, 'the array has no closing "]".')
                        return
                    end = self._find_end(text, at, line, may_go_on=False)
                assert end
                yield line, text[at:end]
                if (breaks := text.count("\n", at, end)) and by_line:
                    self.recut = self.recut or self.place(line)
                position, line, at = position + 1, line + breaks, end

    def _find_end(self, text: str, at: int, line: int, may_go_on: bool) -> int | None:
        """Where the row that starts `at` ends, or None if more text must tell."""
        problem = None
        try:
            if self._is_document or text[at] == "{":
                end = self._decoder.raw_decode(text, at)[1]
                if self._is_document or _AFTER_A_ROW.match(text, end):
                    return end
        except RecursionError:
            problem = TOO_DEEP
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or text.find("\n", error.pos) < 0
            if ran_out and may_go_on and len(text) - at <= MAX_ROW_CHARS:
                return None
            line, problem = line + text.count("\n", at, error.pos), _explain(error)
        if problem and (self._is_document or _INDENTED.match(text, at)):
            raise self._broken(line, problem)
        return len(text) if (end := text.find("\n", at)) < 0 else end

    def _broken(self, line: int, problem: str) -> P2PError:
        return P2PError(f"{self.place(line)}: {problem} Mend it, or write one row a line.")

    def parse(self, raw: str) -> dict[str, Any]:
        if len(raw) > MAX_ROW_CHARS:
            raise BadValue(TOO_LONG)
        row = parse_json(raw)
        if type(row) is dict:
            return row
        if type(row) is str:
            return {"prompt": row}
        raise BadValue(f'a row must be an object such as {{"prompt": "..."}}, not {v.show(row)}.')


def _is_one_value(line: str) -> bool:
    try:
        _check_syntax(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True


def parse_json(text: str) -> Any:
    try:
        try:
            value = _decode(text)
            # msgspec keeps the last of two equal keys, and so one colon fewer.
            is_plain = msgspec.json.encode(value).count(b":") == text.count(":")
        except (msgspec.DecodeError, UnicodeError):
            is_plain = False
        value = value if is_plain else _parse_slowly(text.rstrip(BLANK))
    except RecursionError:
        raise BadValue(TOO_DEEP) from None
    if len(text) > 2 * MAX_DEPTH and text.count("{") + text.count("[") > MAX_DEPTH:
        deque(v.leaves(value), maxlen=0)
    return value


def _parse_slowly(text: str) -> Any:
    """Takes the NaN that Python writes for a missing value, and can say what else is wrong."""
    check_characters(text)
    try:
        value = json.loads(
            text,
            parse_constant=lambda word: None if word == "NaN" else float(word),
            object_pairs_hook=_unique_keys,
        )
    except json.JSONDecodeError as error:
        raise BadValue(_explain(error)) from None
    except ValueError:
        raise BadValue("a number has too many digits. Put it in quotes.") from None
    check_characters(json.dumps(value, ensure_ascii=False))
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadValue(f"the key {v.show(key)} appears twice. Keep one.")
    return result


def _explain(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"broken JSON at column {error.colno}, {v.show(found) if found else 'its end'}: {cause}."
