"""Results in input order, to a terminal, a pipe or a device."""

import errno
import os
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from p2p.data.results.disk import cannot_write
from p2p.errors import P2PError


class Stream:
    """Results that finish early wait in memory."""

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
                raise P2PError(f"{self._name} was closed before the last line.") from None
            raise cannot_write(self._name, error) from None

    def _send(self, data: bytes) -> None:
        self._stream.flush()
        while data:  # Under PYTHONUNBUFFERED, a write may take only a part.
            data = data[self._stream.buffer.write(data) :]
        self._stream.buffer.flush()
