"""Streams the lines of a text file, however it was saved."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from p2p.data.escaping import printable
from p2p.data.prompt_rows import MAX_ROW_CHARS
from p2p.data.source import Source, unreadable
from p2p.data.values import BadValue, show
from p2p.errors import P2PError

# Space, and what joining files leaves between their rows: byte order marks and Windows' Ctrl-Z.
BLANK = " \t\n\ufeff\x1a\xa0"
TOO_LONG = f"the row is longer than {MAX_ROW_CHARS:,} characters."

# Bytes that are not text become half a character, so that they spoil only their own row.
_SPOIL = "p2p.spoil"
codecs.register_error(_SPOIL, lambda error: ("\udcff", error.end))
_HALF = re.compile("[\ud800-\udfff]")
_GZIP = b"\x1f\x8b"


class TextSource(Source):
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.name, self.files, self.options = printable(path.name), [path], {"encoding": encoding}
        self._encoding = encoding
        with path.open("rb") as file:
            # To seek in a compressed file is to unpack it from its start.
            self.seeks = file.read(2) != _GZIP

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        [path] = self.files
        try:
            with path.open("rb") if self.seeks else gzip.open(path) as file:
                yield self._decoded(file)
        except (OSError, EOFError, zlib.error) as error:
            raise unreadable(path, error) from None

    def _decoded(self, file: io.BufferedReader | gzip.GzipFile) -> TextIO:
        encoding = self._encoding or json.detect_encoding(file.peek(4)[:4])
        try:
            return io.TextIOWrapper(file, encoding, _SPOIL)
        except (LookupError, TypeError):
            raise P2PError(f"{show(encoding)} is not an encoding. Try utf-8 or cp1252.") from None


def finish_line(file: TextIO, start: str) -> None:
    """Pass over the rest of a line that is too long to hold."""
    while start and not start.endswith("\n"):
        start = file.readline(1 << 20)


def check_characters(text: str) -> None:
    if not text.isascii() and (half := _HALF.search(text)):
        before = show(text[max(0, half.start() - 20) : half.start()])
        raise BadValue(f"what follows {before} is not a character. Save the file as UTF-8.")
