"""CSV and TSV as spreadsheets save them. Every cell stays text, and an empty one is null."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from p2p.data.source import Mark, Record
from p2p.data.text import BLANK, TextSource, check_characters, how_to_pass, read_line
from p2p.data.values import MAX_ROW_CHARS, TOO_LONG, BadValue, located, show
from p2p.errors import P2PError

_MAX_TITLE_ROWS = 10
_NAMED_DELIMITER = re.compile(r"sep=(.)\n")
_TSV_ROW = re.compile(r"[^\t]+\t|\s*\Z")
_QUOTES = 'Put the cell in quotes, and write each quote inside it twice ("").'


class Csv(TextSource):
    def __init__(
        self, path: Path, name: str, arguments: Mapping[str, Any], expected: Collection[str]
    ) -> None:
        """A row that names one of the `expected` columns is the header, even under a title."""
        super().__init__(path, name, arguments.get("encoding"))
        delimiter = self.options["delimiter"] = arguments.get("delimiter")
        self._has_quotes = arguments.get("quotes")
        if self._has_quotes not in (None, True, False):
            raise P2PError(f'"quotes" must be true or false, not {show(self._has_quotes)}.')
        if self._has_quotes is False:
            self.options["quotes"] = False
        if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1):
            raise P2PError(f"the delimiter must be one character, not {show(delimiter)}.")
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        start = self.start()
        if named := _NAMED_DELIMITER.match(start):
            delimiter, start = named[1], start[named.end() - 1 :]
        usual = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
        self._delimiter, self._header_line, header = _find_header(
            start, delimiter or usual, {name.casefold() for name in expected}
        )
        self._columns = [name.strip(BLANK) for name in header]
        # Who types "id, prompt" puts that space in the rows too.
        self._is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        with located(self.place(self._header_line)):
            check_characters(",".join(self._columns))
            for name, times in Counter(filter(None, self._columns)).items():
                if times > 1:
                    raise BadValue(f"{times} columns are named {show(name)}. Rename all but one.")

    def read(
        self, start: Mark, columns: Container[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position = start.position
        # Many writers of TSV quote nothing, so there a quote may be text.
        may_lack_quotes = self._delimiter == "\t" and self._has_quotes is None
        with self.open(start.offset) as file:
            lines = _Lines(file, start.line)
            if not start.offset:
                deque(islice(lines, self._header_line), maxlen=0)
            reader = csv.reader(
                lines,
                delimiter=self._delimiter,
                strict=True,
                skipinitialspace=self._is_spaced,
                quoting=csv.QUOTE_NONE if self._has_quotes is False else csv.QUOTE_MINIMAL,
            )
            while True:
                number = lines.start_row()
                try:
                    cells = next(reader, None)
                except (csv.Error, BadValue) as error:
                    if may_lack_quotes and any('"' in line for line in lines.row):
                        raise self._ambiguous(number) from None
                    yield number, lines.give_up_row(error)
                else:
                    if cells is None:
                        return
                    if not "".join(cells).strip(BLANK):
                        continue
                    if may_lack_quotes and lines.row[1:] and self._may_be_rows(lines.row, cells):
                        raise self._ambiguous(number)
                    yield number, cells
                position += 1
                if not lines.again:
                    self.mark(marks, position, lines.number, file)

    def _may_be_rows(self, lines: list[str], cells: list[str]) -> bool:
        """Whether the lines of one row would also make sense as a row each."""
        has_spare_tabs = len(cells) > len(self._columns) or "\t" in "".join(cells)
        return has_spare_tabs and all(map(_TSV_ROW.match, lines))

    def _ambiguous(self, line: int) -> P2PError:
        unquoted = how_to_pass('{"quotes": false}')
        return P2PError(
            f"{self.place(line)}: a cell starts with a quote, which may be text or may enclose the "
            f"cell. If the file's quotes are text, pass {unquoted}; otherwise pass true there."
        )

    def parse(self, raw: list[str] | BadValue) -> dict[str, Any]:
        if isinstance(raw, BadValue):
            raise raw
        check_characters(self._delimiter.join(raw))
        if any(raw[len(self._columns) :]):
            raise BadValue(
                f"the row has {len(raw)} cells, and the header {len(self._columns)}. A cell that "
                f"holds {show(self._delimiter)} needs quotes around it."
            )
        return {name: cell or None for name, cell in zip_longest(self._columns, raw) if name}


class _Lines:
    """Feeds the CSV reader, and takes back the lines that a stray quote made it swallow."""

    def __init__(self, file: TextIO, number: int) -> None:
        self._file, self.number = file, number
        self.again: deque[str] = deque()
        self.start_row()

    def start_row(self) -> int:
        self.row: list[str] = []
        self._length, self._is_second_try = 0, bool(self.again)
        return self.number + 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self.again.popleft() if self.again else read_line(self._file)
        if not line:
            raise StopIteration
        self.number += 1
        self.row.append(line)
        self._length += len(line)
        if self._length > MAX_ROW_CHARS:
            raise BadValue(TOO_LONG)
        return line

    def give_up_row(self, error: Exception) -> BadValue:
        problem = TOO_LONG if isinstance(error, BadValue) else f"a quote is out of place. {_QUOTES}"
        swallowed = self.row[1:]
        # No line is taken back twice, so that time stays linear whatever the file holds.
        if swallowed and self._is_second_try:
            return BadValue(f"{problem} The row runs on to line {self.number}.")
        self.again.extendleft(reversed(swallowed))
        self.number -= len(swallowed)
        return BadValue(problem)


def _find_header(start: str, delimiters: str, expected: set[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the header's last line, and its names."""
    candidates = []
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(start), delimiter=delimiter)
        rows = (row for row in reader if "".join(row).strip(BLANK))
        with suppress(csv.Error):
            for rank, names in enumerate(islice(rows, _MAX_TITLE_ROWS)):
                known = not expected.isdisjoint(name.strip(BLANK).casefold() for name in names)
                candidates.append(((known, -rank, len(names)), (delimiter, reader.line_num, names)))
    return max(candidates, key=lambda each: each[0])[1] if candidates else (",", 0, [])
