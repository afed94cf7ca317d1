"""Cuts a prompt file's text into rows, each with the place where it starts."""

import json
import re
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import PurePath
from typing import Any

from p2p.data.values import BadValue, show
from p2p.errors import P2PError

MAX_ROWS = 1_000_000
MAX_ROW_CHARS = 1 << 24
MAX_DEPTH = 100

Row = tuple[str, Any]

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonlines"}
# Both patterns also match broken JSON, which must fail as JSON and not pass as text.
# Neither matches prompts such as "[INST] Hello", "[1] Cite this" or "{name} is".
_JSON_START = re.compile(
    r"""[\s\ufeff]*+(?:
        \[ [\s\[]*+ (?: ["'\u201c\]] | \{ | \Z )
        | \[ [ \t]*+ \n
        | \{ [\s{]*+ (?: ["'\u201c\\}] | \w++"?\s*+: | \Z )
    )""",
    re.VERBOSE,
)
_JSON_ROW = re.compile(
    r"""^[ \t\ufeff]*+
    (?: "?[\[{] [^\n]{0,1000}? ["'\u201c] | "? )
    (?:prompt|messages) \\?["'\u201d]++ \s*+ :""",
    re.VERBOSE | re.MULTILINE,
)
# Joining files leaves byte order marks between rows; `jq --seq` writes record separators.
_GAP = re.compile(r"[\s\ufeff\u200b]*")
_LINE = re.compile(r"[^\n]+")


def split_rows(text: str, name: str) -> list[Row]:
    """(where, value) for each JSON value, or for each line of plain text."""
    if PurePath(name).suffix.lower() in _JSON_SUFFIXES:
        found = _JsonRows(text, name).rows()
    elif _JSON_START.match(text) or _JSON_ROW.search(text):
        hint = ' The file looks like JSON; if it is text, put each prompt in {"prompt": "..."}.'
        found = _JsonRows(text, name, hint).rows()
    else:
        found = _text_rows(text, name)
    rows: list[Row] = []
    for row in found:
        if len(rows) == MAX_ROWS:
            raise P2PError(f"{row[0]}: more than {MAX_ROWS:,} prompts. Split the file into runs.")
        rows.append(row)
    return rows


def _check_length(where: str, length: int) -> None:
    if length > MAX_ROW_CHARS:
        raise P2PError(f"{where}: the row is longer than {MAX_ROW_CHARS:,} characters.")


class _Lines:
    """Line numbers of ascending offsets, in one pass over the text."""

    def __init__(self, text: str) -> None:
        self._text, self._offset, self.line = text, 0, 1

    def at(self, offset: int) -> int:
        self.line += self._text.count("\n", self._offset, offset)
        self._offset = offset
        return self.line


def _text_rows(text: str, name: str) -> Iterator[Row]:
    lines = _Lines(text)
    for match in _LINE.finditer(text):
        if not _GAP.fullmatch(match[0]):
            where = f"{name} line {lines.at(match.start())}"
            _check_length(where, len(match[0]))
            yield where, match[0].lstrip("\ufeff").rstrip(" \t")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadValue(f"the key {show(key)} appears twice. Keep one.")
    return result


class _JsonRows:
    """Reads values one at a time, also inside an array, so that each has a line number."""

    def __init__(self, text: str, name: str, hint: str = "") -> None:
        self._text, self._name, self._hint = text, name, hint
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
        self._lines = _Lines(text)
        self._count = 0

    def rows(self) -> Iterator[Row]:
        offset = self._skip(0)
        while offset < len(self._text):
            read = self._array if self._text[offset] == "[" else self._row
            offset = yield from read(offset)

    def _skip(self, offset: int) -> int:
        gap = _GAP.match(self._text, offset)
        assert gap
        return gap.end()

    def _array(self, start: int) -> Generator[Row, None, int]:
        offset = self._skip(start + 1)
        while not self._text.startswith("]", offset):
            if offset == len(self._text):
                raise self._broken(start, offset, 'the array has no closing "]"')
            offset = yield from self._row(offset)
            if self._text.startswith(",", offset):
                offset = self._skip(offset + 1)
            elif self._text[offset : offset + 1] not in ("]", ""):
                raise self._broken(offset, offset, 'expecting "," or "]" before this')
        return self._skip(offset + 1)

    def _row(self, start: int) -> Generator[Row, None, int]:
        previous = self._lines.line
        where = f"{self._name} line {self._lines.at(start)}"
        self._count += 1
        if self._count > 1 and self._lines.line == previous:
            where += f" (row {self._count})"
        try:
            value, end = self._decoder.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            raise self._broken(start, error.pos, self._explain(start, error)) from None
        except BadValue as problem:
            raise P2PError(f"{where}: {problem}") from None
        except RecursionError:
            raise P2PError(f"{where}: the row nests more than {MAX_DEPTH} levels deep.") from None
        except ValueError:
            raise P2PError(f"{where}: a number has too many digits. Put it in quotes.") from None
        _check_length(where, end - start)
        yield where, value
        return self._skip(end)

    def _explain(self, start: int, error: json.JSONDecodeError) -> str:
        found = self._text[error.pos : error.pos + 2]
        if not found or error.msg.startswith("Unterminated"):
            return "the file ends in the middle of the row"
        if error.msg.startswith("Invalid control"):
            if found[0] == "\n":
                return "a string is not closed on its line; write a line break in it as \\n"
            return f"a control character must be written as {show(found[0])}"
        if found[0] == "#" or found in ("//", "/*"):
            return "JSON has no comments"
        if found == "``":
            return "remove the Markdown fence around the rows"
        if found[0] in "]}" and self._text[start : error.pos].rstrip().endswith(","):
            return f'remove the comma before "{found[0]}"'
        if found[0] in "'\u201c\u201d":
            return "strings need straight double quotes"
        if error.pos == start and found[0] == ",":
            return "a stray comma; only the rows of an array have commas between them"
        if error.pos == start:
            return 'expecting a row such as {"prompt": "..."} (plain text belongs in a .txt file)'
        return error.msg[0].lower() + error.msg[1:]

    def _broken(self, start: int, offset: int, problem: str) -> P2PError:
        first, line = (self._text.count("\n", 0, end) + 1 for end in (start, offset))
        column = offset - self._text.rfind("\n", 0, offset)
        spot = f"column {column}" if line == first else f"line {line}, column {column}"
        return P2PError(f"{self._name} line {first}: broken JSON at {spot}: {problem}.{self._hint}")
