"""Where results go, in input order: a file that outlasts a killed run, or a stream."""

import errno
import fcntl
import itertools
import logging
import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from p2p.data.prompts import Request
from p2p.data.results.resume import Earlier, read_earlier
from p2p.errors import P2PError

log = logging.getLogger(__name__)


class OutputClosed(P2PError):
    """The reader of the results has gone, as `head` does."""


def cannot_write(name: str, error: OSError) -> P2PError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "Free some space, or put --output-file on another disk"
    elif error.errno == errno.ENOENT:
        fix = "Create its folder, or choose another --output-file"
    else:
        fix = "Choose another --output-file"
    return P2PError(f"cannot write results to {name}: {error.strerror}. {fix}.")


class StreamOutput:
    """A terminal, a pipe or a device. Results that finish early wait in memory."""

    def __init__(self, stream: TextIO, name: str, *, owned: bool = False) -> None:
        self.is_terminal = stream.isatty()
        self._stream, self._name, self._owned = stream, name, owned
        self._waiting: dict[int, str] = {}
        self._next = 0

    def put(self, position: int, text: str) -> None:
        self._waiting[position] = text
        while self._next in self._waiting:
            self._write(self._waiting.pop(self._next))
            self._next += 1

    def close(self) -> None:
        try:
            for position in sorted(self._waiting):
                self._write(self._waiting.pop(position))
        finally:
            if self._owned:
                self._stream.close()

    def _write(self, text: str) -> None:
        try:
            if self.is_terminal:
                # Takes progress bars off the screen, and draws them again below the text.
                with tqdm.external_write_mode():
                    self._send(text.encode(self._stream.encoding, "backslashreplace"))
            else:
                self._send(text.encode())
        except OSError as error:
            # Python flushes the stream again when it exits, and would print that failure too.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if error.errno == errno.EPIPE:
                raise OutputClosed(f"{self._name} was closed before the last line.") from None
            raise cannot_write(self._name, error) from None

    def _send(self, data: bytes) -> None:
        self._stream.flush()
        while data:  # Under PYTHONUNBUFFERED, a write may take only a part.
            data = data[self._stream.buffer.write(data) :]
        self._stream.buffer.flush()


class FileOutput:
    """A file of whole lines. Results that finish early also go to a `.pending` file at once.

    The two files together always hold every finished result. Nothing that an earlier run left
    is touched before the first result, and then it is moved aside, or resumed.
    """

    is_terminal = False

    @staticmethod
    def pending_path(path: Path) -> Path:
        return Path(f"{os.path.realpath(path)}.pending")

    def __init__(self, path: Path) -> None:
        self._name = str(path)
        self._path = Path(os.path.realpath(path))
        self._pending_path = self.pending_path(path)
        self._waiting: dict[int, bytes] = {}
        self._file: int | None = None
        # The next position and the file's length: one value, so that Ctrl-C cannot part them.
        self._written = (0, 0)
        self._pending_size = 0
        self._earlier: Earlier | None = None
        self._was_complete = False
        self._mode = 0o666
        with suppress(FileNotFoundError):
            os.close(os.open(self._path, os.O_WRONLY))
            self._mode = stat.S_IMODE(self._path.stat().st_mode)
        self._pending = os.open(self._pending_path, os.O_RDWR | os.O_CREAT, self._mode)
        self._lock()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._pending, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._pending)
            raise P2PError(
                f"another run is writing to {self._name}. Stop it, or choose another --output-file."
            ) from None
        except OSError as error:  # Some cluster file systems have no locks.
            log.debug("cannot lock %s: %s", self._pending_path, error)

    def resume(self, requests: Sequence[Request]) -> list[int]:
        """Go on from what the files hold. Returns the positions that have no result."""
        if not self._path.exists():
            return list(range(len(requests)))
        try:
            earlier = read_earlier(requests, self._path, self._pending_path)
        except OSError as error:
            self.close()
            raise P2PError(f"cannot read {self._name} to resume: {error.strerror}.") from None
        except BaseException:
            self.close()
            raise
        missing = [position for position in range(len(requests)) if not earlier.holds(position)]
        self._earlier, self._was_complete = earlier, not missing
        return missing

    def put(self, position: int, text: str) -> None:
        self._waiting[position] = data = text.encode()
        try:
            self._start()
            if position != self._written[0]:
                self._pending_size = _write_at(self._pending, self._pending_size, data)
            while self._written[0] in self._waiting:
                self._append(self._written[0])
            if self._pending_size and not self._waiting:
                if self._earlier and self._earlier.ahead:
                    # A power cut must not take what an earlier run had on the disk.
                    os.fsync(self._start())
                    self._earlier.ahead.clear()
                self._pending_size = 0
                os.ftruncate(self._pending, 0)
        except OSError as error:
            raise cannot_write(self._name, error) from None

    def close(self) -> None:
        try:
            if self._waiting or self._was_complete:
                self._start()
            for position in sorted(self._waiting):
                if position >= self._written[0]:
                    self._append(position)
            if self._file is not None:
                # A network file system may report a full disk only now.
                os.fsync(self._file)
                os.ftruncate(self._pending, 0)
        except OSError as error:
            raise cannot_write(self._name, error) from None
        finally:
            with suppress(OSError):
                if os.fstat(self._pending).st_size == 0:
                    self._pending_path.unlink()
            for file in (self._file, self._pending):
                if file is not None:
                    with suppress(OSError):
                        os.close(file)

    def _append(self, position: int) -> None:
        size = _write_at(self._start(), self._written[1], self._waiting[position])
        self._written = (position + 1, size)
        del self._waiting[position]

    def _start(self) -> int:
        if self._file is None:
            if self._earlier is None:
                self._keep_earlier_run()
            else:
                self._take_over(self._earlier)
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, self._mode)
        return self._file

    def _take_over(self, earlier: Earlier) -> None:
        """Leave the files as if this run had written them: in order up to a gap, the rest pending.

        A result leaves the first file only once the second has it, so a kill loses nothing.
        """
        size = earlier.pending_size
        os.ftruncate(self._pending, size)
        if size and os.pread(self._pending, 1, size - 1) != b"\n":
            earlier.pending_size = _write_at(self._pending, size, b"\n")
        for position in sorted(earlier.unsaved):
            data = earlier.ahead[position]
            earlier.pending_size = _write_at(self._pending, earlier.pending_size, data)
        os.fsync(self._pending)
        os.truncate(self._path, earlier.size)
        self._written, self._pending_size = (earlier.count, earlier.size), earlier.pending_size
        self._waiting |= earlier.ahead

    def _keep_earlier_run(self) -> None:
        has_results = self._path.exists() and self._path.stat().st_size > 0
        has_pending = os.fstat(self._pending).st_size > 0
        if not (has_results or has_pending):
            return
        names = (f"{self._path}.{number}" for number in itertools.count(1))
        kept = next(n for n in names if not any(map(os.path.lexists, (n, f"{n}.pending"))))
        if has_pending:
            # Copied, not renamed: this file holds the lock.
            shutil.copy(self._pending_path, f"{kept}.pending")
            os.ftruncate(self._pending, 0)
            log.warning("The earlier %s.pending is kept as %s.pending", self._name, kept)
        if has_results:
            self._path.rename(kept)
            log.warning("The earlier %s is kept as %s", self._name, kept)


def _write_at(file: int, offset: int, data: bytes) -> int:
    """Write all of `data` or none of it, and return the offset of its end."""
    done = 0
    try:
        while done < len(data):
            done += os.pwrite(file, data[done:], offset + done)
    except OSError:
        with suppress(OSError):
            os.ftruncate(file, offset)
        raise
    return offset + done
