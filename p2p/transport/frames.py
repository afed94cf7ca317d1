"""Frames: a mark, a length, a width, and the bytes, striped over that many connections. No I/O."""

import mmap
import struct
from collections import deque
from collections.abc import Iterable, Iterator

MAX_FRAME_BYTES = 2**30
MARK = b"p2pF"
HEADER = struct.Struct("<4sIB")
MAX_PIECE_BYTES = 512 * 1024
MAX_EAGER_BYTES = 16 * 2**20


class BadFrame(Exception):
    """The peer's fault. The message reads on from the peer's name."""


def header(size: int, width: int = 1) -> bytes:
    return HEADER.pack(MARK, size, width)


def size_and_width(head: bytes | memoryview, connections: int) -> tuple[int, int]:
    mark, size, width = HEADER.unpack(head)
    if mark != MARK or not 1 <= width <= connections:
        raise BadFrame(f"sent a garbled frame (it starts with {head.hex()})")
    if size > MAX_FRAME_BYTES:
        raise BadFrame(f"sent an oversized frame ({size} bytes; the limit is {MAX_FRAME_BYTES})")
    return size, width


def room_for(size: int) -> memoryview:
    """A large frame takes memory only as its bytes arrive, whatever length its header claims."""
    if size <= MAX_EAGER_BYTES:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def pieces(size: int, width: int) -> Iterator[tuple[int, int, int]]:
    """The connection, start and end of each piece of a frame. Its header takes connection 0."""
    count = -(-size // (width * MAX_PIECE_BYTES)) * width
    for number in range(count):
        yield number % width, size * number // count, size * (number + 1) // count


def stripe(parts: Iterable[memoryview], size: int, width: int) -> list[list[memoryview]]:
    """What each connection carries of the frame that these parts make."""
    stripes: list[list[memoryview]] = [[] for _ in range(width)]
    stripes[0].append(memoryview(header(size, width)))
    left = deque(parts)
    for connection, start, end in pieces(size, width):
        while start < end:
            part = left.popleft()
            if len(part) > end - start:
                left.appendleft(part[end - start :])
                part = part[: end - start]
            stripes[connection].append(part)
            start += len(part)
    return stripes
