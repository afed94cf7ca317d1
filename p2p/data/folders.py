"""Several files as one input."""

import glob
import os
from collections.abc import Container, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from p2p.data.source import Mark, Record, Source
from p2p.errors import P2PError

# A record's number holds both its file and its place there.
_FILE_STEP = 1 << 40


class Folder(Source):
    def __init__(self, name: str, sources: list[Source]) -> None:
        self.name, self._sources = name, sources
        self.files = [file for source in sources for file in source.files]
        # A folder named lang=en gives its rows that column.
        self._constants = [
            dict(unquote(part).split("=", 1) for part in Path(s.name).parent.parts if "=" in part)
            for s in sources
        ]
        self.options = {"folders": self._constants}
        if texts := [s for s in sources if "folders" not in s.options]:
            # The digest of their bytes does not show where one ends and the next starts.
            self.options["texts"] = [(s.options, s.files[0].stat().st_size) for s in texts]

    def read(
        self, start: Mark, columns: Container[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        position = start.position
        for at in range(start.file, len(self._sources)):
            own = [start if at == start.file else Mark(position)]
            for number, raw in self._sources[at].read(own[0], columns, marks and own):
                yield at * _FILE_STEP + number, (at, raw)
                position += 1
            if marks:
                marks += [mark._replace(file=at) for mark in own]

    def parse(self, raw: tuple[int, Any]) -> dict[str, Any]:
        return self._constants[raw[0]] | self._sources[raw[0]].parse(raw[1])

    def pads_with_nulls(self, raw: tuple[int, Any]) -> bool:
        return self._sources[raw[0]].pads_with_nulls(raw[1])

    def place(self, number: int) -> str:
        at, own = divmod(number, _FILE_STEP)
        return self._sources[at].place(own)


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Writers keep unfinished files and their own notes under names that start with . or _."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir():
            yield from files_under(path, (*above, real))
        elif path.exists():
            yield path
        else:
            raise P2PError(f"{path} is a link to nothing. Mend or remove it.")


def matches(pattern: Path) -> tuple[Path, list[Path]]:
    """The folder in which a glob starts, and its files. `**` may reach one by several links."""
    root = Path(*takewhile(lambda part: glob.escape(part) == part, pattern.parts))
    found = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    by_target: dict[str, Path] = {}
    for path in found:
        for file in files_under(path) if path.is_dir() else [path]:
            by_target.setdefault(os.path.realpath(file), file)
    return root, list(by_target.values())
