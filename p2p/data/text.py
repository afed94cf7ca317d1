"""Streams the lines of a text file."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from p2p.data.source import MARK_EVERY, Mark, Record, Source, unreadable
from p2p.data.values import MAX_ROW_CHARS, TOO_LONG, BadValue, show
from p2p.errors import P2PError

# Space, and what joining files leaves between their rows: byte order marks and Windows' Ctrl-Z.
BLANK = " \t\n\ufeff\x1a\xa0"

# Bytes that are not text become half a character, so that they spoil only their own row.
_SPOIL = "p2p.spoil"
codecs.register_error(_SPOIL, lambda error: ("\udcff", error.end))
_HALF = re.compile("[\ud800-\udfff]")
_JSON_ROW = re.compile(
    r"""\s*("?[\[{].{0,1000}?["'\u201c]|"?)(prompt|messages)\\?["'\u201d]+\s*:"""
)


def _open_zstd(path: Path) -> io.BufferedReader:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(path.open("rb"), "zstd"))


# By a file's first bytes: a pipe has no suffix, and a browser may unpack a file but keep its name.
_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


def how_to_pass(arguments: str) -> str:
    return f"--dataset-kwargs '{arguments}' (dataset_kwargs in a config)"


class TextSource(Source):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.name, self.files, self.options = name, [path], {"encoding": encoding}
        with path.open("rb") as file:
            start = file.read(4)
        self._encoding, self._unpack = encoding, _UNPACKERS.get(start) or _UNPACKERS.get(start[:2])

    @contextmanager
    def open(self, offset: str = "") -> Iterator[TextIO]:
        [path] = self.files
        try:
            with self._unpack(path) if self._unpack else path.open("rb") as file:
                encoding = self._encoding or json.detect_encoding(file.peek(4)[:4])
                try:
                    text = io.TextIOWrapper(file, encoding, _SPOIL)
                except (LookupError, TypeError):
                    raise P2PError(f"{show(encoding)} is not an encoding. Try cp1252.") from None
                if offset:
                    text.seek(int(offset))
                yield text
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise unreadable(self.name, error) from None

    def start(self, size: int = 1 << 18) -> str:
        with self.open() as file:
            return file.read(size)

    def mark(self, marks: list[Mark] | None, position: int, line: int, file: TextIO) -> None:
        # To seek in a compressed file is to unpack it from its start.
        if marks and position - marks[-1].position >= MARK_EVERY and not self._unpack:
            marks.append(Mark(position, line, str(file.tell())))


class Text(TextSource):
    """One prompt a line."""

    def __init__(self, path: Path, name: str, encoding: str | None, is_certain: bool) -> None:
        super().__init__(path, name, encoding)
        self.options["format"], self._is_certain = "text", is_certain

    def read(
        self, start: Mark, columns: Container[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position, number = start.position, start.line
        with self.open(start.offset) as file:
            while line := read_line(file):
                number += 1
                if line.strip(BLANK + "\u200b").strip():
                    yield number, line
                    self.mark(marks, position := position + 1, number, file)

    def parse(self, raw: str) -> dict[str, Any]:
        if len(raw) > MAX_ROW_CHARS:
            raise BadValue(TOO_LONG)
        if "\0" in raw:
            raise BadValue("a NUL byte, which is not text. Unpack the file, or name its format.")
        check_characters(raw)
        if not self._is_certain and _JSON_ROW.match(raw):
            raise BadValue(
                "a row of JSON among lines of text. Remove the text, or pass --input-format text."
            )
        return {"prompt": raw.lstrip("\ufeff").rstrip(" \t\n\x1a")}


def read_line(file: TextIO) -> str:
    """Of a line that is too long for a row, only enough to tell so."""
    line = rest = file.readline(MAX_ROW_CHARS + 1)
    while len(line) > MAX_ROW_CHARS and rest and not rest.endswith("\n"):
        rest = file.readline(1 << 20)
    return line if rest is line else line + "\n"


def check_characters(text: str) -> None:
    if not text.isascii() and (half := _HALF.search(text)):
        before = show(text[max(0, half.start() - 20) : half.start()])
        encoding = how_to_pass('{"encoding": "cp1252"}')
        raise BadValue(
            f"what follows {before} is not a character. Save the file as UTF-8, or name its "
            f"encoding, as in {encoding}."
        )
