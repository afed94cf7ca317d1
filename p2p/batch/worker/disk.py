"""Large files that a kill or a full disk must leave whole."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from p2p import files
from p2p.errors import P2PError


def cannot_write(path: Path, error: OSError) -> P2PError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space" if is_full else "Put that right"
    return P2PError(
        f"cannot write {path}: {error.strerror or error}. {fix}, and the same command goes on."
    )


@contextmanager
def replacing(path: Path, draft: Path) -> Iterator[BinaryIO]:
    try:
        with files.replacing(path, draft) as file:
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
    """Each line goes to the kernel at once, so a killed worker loses none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise cannot_write(path, error) from None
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

    def sync(self) -> None:
        """A network file system may report a full disk only here."""
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise cannot_write(self.path, error) from None

    def close(self) -> None:
        with self._file:
            self.sync()
