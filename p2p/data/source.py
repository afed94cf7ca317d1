"""What the readers of all formats have in common."""

import json
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from p2p.errors import P2PError

MARK_EVERY = 1024

# The number of a row's line, or of the row where there are no lines, and what `parse` takes.
Record = tuple[int, Any]


class Mark(NamedTuple):
    """A row at which reading can start. Only its source can interpret `line` and `offset`."""

    position: int = 0
    line: int = 0
    offset: str = ""
    file: int = 0  # among several


class Source(ABC):
    """Cutting out a record is cheap and parsing it is not, so the two are separate steps."""

    name: str
    files: list[Path]
    # What, besides the bytes of the files, decides which rows are read.
    options: dict[str, Any]
    # Where rows were found that a scan of version 1 counted otherwise, once they have been read.
    recut: str | None = None

    @abstractmethod
    def read(
        self, start: Mark, columns: Container[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        """The records from `start` on. They may lack all but `columns`. Adds to `marks`."""

    @abstractmethod
    def parse(self, raw: Any) -> dict[str, Any]:
        """A record's row, as a new object, or BadValue."""

    def pads_with_nulls(self, raw: Any) -> bool:
        """A table gives each object the keys of all objects in its column, with nulls as values."""
        return False

    def place(self, number: int) -> str:
        return f"{self.name} line {number}"

    def stamp(self) -> list[tuple[int, int, int]]:
        """Differs whenever the content does, and sometimes when it does not."""
        try:
            stats = [file.stat() for file in self.files]
        except OSError as error:
            raise unreadable(error.filename, error) from None
        return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]

    def content_digest(self) -> str:
        content = blake3()
        for path in self.files:
            try:
                with path.open("rb") as file:
                    while chunk := file.read(1 << 20):
                        content.update(chunk)
            except OSError as error:
                raise unreadable(path, error) from None
        return content.hexdigest()


def unreadable(path: object, error: Exception) -> P2PError:
    cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
    return P2PError(f"cannot read {path}: {cause.rstrip('.')}.")


@contextmanager
def in_temporary_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise P2PError(
            f"cannot keep a copy of the prompts in {tempfile.tempdir}: {error.strerror}. "
            "Set TMPDIR to a folder with room for them."
        ) from None


def digest(value: Any) -> str:
    return blake3(json.dumps(_ordered(value), default=repr).encode()).hexdigest(16)


def _ordered(value: Any) -> Any:
    """The order of keys is no change, and YAML's keys may be of mixed types."""
    if isinstance(value, Mapping):
        return {str(key): _ordered(value[key]) for key in sorted(value, key=str)}
    return [_ordered(each) for each in value] if isinstance(value, list | tuple) else value
