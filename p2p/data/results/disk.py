"""Files of lines that a kill, a power cut or a full disk must leave whole."""

import codecs
import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from p2p import files
from p2p.errors import P2PError

T = TypeVar("T")

SYNC_EVERY_S = 3.0
_START = b'{"id":'  # of a result, in every format
_ANOTHER = re.compile(rb'}\s*{"id":')
_HOLE = b"\0" * 4  # what a power cut leaves where data never reached the disk


def cannot_write(place: object, error: OSError) -> P2PError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space, and resume" if is_full else "Put that right, or choose another output"
    return P2PError(f"cannot write {place}: {error.strerror or error}. {fix}.")


def bare(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).rstrip(b"\0")


def read_lines(file: BinaryIO, decode: Callable[[bytes], T]) -> Iterator[tuple[bytes, T | None]]:
    """Each line with its value. One that is blank, or that a kill or a power cut spoilt, has None.

    Any other line that `decode` refuses may be somebody's own, so it is an error.
    """
    for number, line in enumerate(file, 1):
        data, is_last = bare(line), not line.endswith(b"\n")
        try:
            value = decode(data)
        except (ValueError, RecursionError):
            is_one = _START.startswith(data[: len(_START)]) and not _ANOTHER.search(data)
            is_torn = is_last and is_one
            if not (is_torn or _HOLE in line or data.isspace()):
                raise P2PError(
                    f"{file.name} line {number}: not a result, which is one line of JSON in UTF-8. "
                    "Remove the line, or choose another output."
                ) from None
            value = None
        yield line, value
        if is_last:
            return  # Its writer may be adding the rest of it.


@contextmanager
def replacing(path: Path, draft: Path) -> Iterator[BinaryIO]:
    """The new file is no more widely readable than the old."""
    try:
        with files.replacing(path, draft) as file:
            with suppress(OSError):
                os.fchmod(file.fileno(), path.stat().st_mode)
            yield file
        _sync_folder(path.parent)
    except OSError as error:
        raise cannot_write(path, error) from None


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Some file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Appender:
    """Each line goes to the kernel at once, so a killed process loses none."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        self.path = path
        with self._explained():
            descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, mode)
            self._file = os.fdopen(descriptor, "a+b", buffering=0)
        self.size = self._file.tell()

    def add(self, line: bytes) -> None:
        try:
            rest = line
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self.size)
            raise cannot_write(self.path, error) from None
        self.size += len(line)

    def read(self, offset: int, size: int) -> bytes:
        with self._explained():
            return os.pread(self._file.fileno(), size, offset)

    def cut(self, size: int) -> None:
        with self._explained():
            self.size = self._file.truncate(size)

    def sync(self) -> None:
        """A network file system may report a full disk only here."""
        with self._explained():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.sync()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self.path, error) from None
