"""CSV and TSV as spreadsheets save them. Every cell stays text, and an empty one is null."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from p2p.data.prompt_rows import MAX_ROW_CHARS
from p2p.data.source import MARK_EVERY, Mark, Record
from p2p.data.text import BLANK, TOO_LONG, TextSource, check_characters, finish_line
from p2p.data.values import BadValue, located, show
from p2p.errors import P2PError

_MOST_TITLE_ROWS = 10
_NAMED_DELIMITER = re.compile(r"sep=(.)\n")
_QUOTES = 'Put the cell in quotes, and write each quote inside it twice ("").'


class Csv(TextSource):
    def __init__(
        self, path: Path, encoding: str | None, delimiter: str | None, expected: Collection[str]
    ) -> None:
        """A row that names one of the `expected` columns is the header, even under a title."""
        super().__init__(path, encoding)
        self.options["delimiter"] = delimiter
        if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1):
            raise P2PError(f"the delimiter must be one character, not {show(delimiter)}.")
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        with self.open() as file:
            start = file.read(1 << 18)
        if named := _NAMED_DELIMITER.match(start):
            delimiter, start = named[1], start[named.end() - 1 :]
        usual = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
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
        self, start: Mark, columns: Collection[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position = start.position
        with self.open() as file:
            lines = _Lines(file, start.line)
            if start.offset:
                file.seek(int(start.offset))
            else:
                deque(islice(lines, self._header_line), maxlen=0)
            reader = csv.reader(
                lines, delimiter=self._delimiter, strict=True, skipinitialspace=self._is_spaced
            )
            while True:
                number = lines.start_row()
                try:
                    cells = next(reader, None)
                except (csv.Error, BadValue) as error:
                    yield number, lines.give_up_row(error)
                else:
                    if cells is None:
                        return
                    if not "".join(cells).strip(BLANK):
                        continue
                    yield number, cells
                position += 1
                if marks is None or position % MARK_EVERY:
                    continue
                if self.seeks and not lines.again:
                    marks.append(Mark(position, lines.number, str(file.tell())))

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
        self._row: list[str] = []
        self._length, self._is_second_try = 0, bool(self.again)
        return self.number + 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self.again.popleft() if self.again else self._file.readline(MAX_ROW_CHARS + 1)
        if not line:
            raise StopIteration
        self.number += 1
        self._row.append(line)
        self._length += len(line)
        if self._length > MAX_ROW_CHARS:
            if len(line) > MAX_ROW_CHARS and not line.endswith("\n"):
                finish_line(self._file, line)
                self._row[-1] += "\n"
            raise BadValue(TOO_LONG)
        return line

    def give_up_row(self, error: Exception) -> BadValue:
        problem = TOO_LONG if isinstance(error, BadValue) else f"a quote is out of place. {_QUOTES}"
        swallowed = self._row[1:]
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
            for rank, names in enumerate(islice(rows, _MOST_TITLE_ROWS)):
                known = not expected.isdisjoint(name.strip(BLANK).casefold() for name in names)
                candidates.append(((known, -rank, len(names)), (delimiter, reader.line_num, names)))
    return max(candidates, key=lambda each: each[0])[1] if candidates else (",", 0, [])
