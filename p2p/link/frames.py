"""Frames on a byte stream: a mark, a length, and that many bytes. No I/O."""

import struct
from collections.abc import Iterator

MAX_FRAME_BYTES = 2**30
MARK = b"p2pF"
HEADER = struct.Struct("<4sI")


class BadFrame(Exception):
    """The peer's fault. The message reads on from the peer's name."""


def header(size: int) -> bytes:
    return HEADER.pack(MARK, size)


class FrameDecoder:
    """Memory grows with the bytes that arrive, whatever length a header claims."""

    def __init__(self) -> None:
        self._header = b""
        self._body = bytearray()
        self.missing = 0
        self.count = 0  # of the frames that have begun

    def feed(self, data: memoryview) -> Iterator[memoryview]:
        """The frames that `data` completes, each in a buffer of its own."""
        while data:
            if len(self._header) < HEADER.size:
                wanted = HEADER.size - len(self._header)
                self._header += data[:wanted]
                data = data[wanted:]
                if len(self._header) < HEADER.size:
                    return
                self.missing = self._checked_size()
                self.count += 1
            piece, data = data[: self.missing], data[self.missing :]
            self._body += piece
            self.missing -= len(piece)
            if not self.missing:
                frame, self._header, self._body = self._body, b"", bytearray()
                yield memoryview(frame)

    def end(self) -> None:
        if self._header:
            got = len(self._header) + len(self._body)
            raise BadFrame(f"sent a truncated frame (the stream ended {got} bytes into it)")

    def _checked_size(self) -> int:
        mark, size = HEADER.unpack(self._header)
        if mark != MARK:
            raise BadFrame(f"sent a garbled frame (it starts with {self._header.hex()})")
        if size > MAX_FRAME_BYTES:
            raise BadFrame(
                f"sent an oversized frame ({size} bytes; the limit is {MAX_FRAME_BYTES})"
            )
        return size
