"""Frames, cut into pieces that may come by any of a link's connections, and twice. No I/O."""

import mmap
import struct
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_FRAME_BYTES = 2**30
MARK = b"p2pF"
HEADER = struct.Struct("<4sQIII")
MAX_PIECE_BYTES = 512 * 1024
MAX_PIECES = 2**16
MAX_EAGER_BYTES = 16 * 2**20
# Of the frames behind one that is not yet whole. Any more wait inside QUIC, which bounds them.
MAX_EARLY_BYTES = 64 * 2**20
_UPKEEP_BYTES = 1024  # of a frame


class BadFrame(Exception):
    """The peer's fault. The message reads on from the peer's name."""


class Piece(NamedTuple):
    """Its header. Frames count from 0, and one of no pieces is the link's clean end."""

    frame: int
    frame_bytes: int
    number: int = 0
    pieces: int = 1

    @property
    def span(self) -> slice:
        size, count = self.frame_bytes, max(self.pieces, 1)
        return slice(size * self.number // count, size * (self.number + 1) // count)

    def pack(self) -> bytes:
        return HEADER.pack(MARK, *self)

    @classmethod
    def unpack(cls, head: bytes | memoryview) -> "Piece":
        mark, *fields = HEADER.unpack(head)
        piece = cls(*fields)
        if mark == MARK and (size := piece.frame_bytes) > MAX_FRAME_BYTES:
            raise BadFrame(
                f"sent an oversized frame ({size} bytes; the limit is {MAX_FRAME_BYTES})"
            )
        is_cut_well = piece.frame_bytes <= piece.pieces * MAX_PIECE_BYTES
        if not (mark == MARK and is_cut_well and piece.number < max(piece.pieces, 1) <= MAX_PIECES):
            raise BadFrame(f"sent a garbled frame (it starts with {head.hex()})")
        return piece


def cut(frame: int, parts: Iterable[memoryview], size: int, count: int) -> list[list[memoryview]]:
    """Each piece of the frame that these parts make, after its header."""
    left, pieces = deque(parts), []
    for number in range(count):
        piece = Piece(frame, size, number, count)
        pieces.append([memoryview(piece.pack())])
        missing = piece.span.stop - piece.span.start
        while missing:
            if len(part := left.popleft()) > missing:
                left.appendleft(part[missing:])
            pieces[-1].append(part[:missing])
            missing -= len(pieces[-1][-1])
    return pieces


def room_for(size: int) -> memoryview:
    """A large frame takes memory only as its bytes arrive, whatever length its header claims."""
    if size <= MAX_EAGER_BYTES:
        return memoryview(bytearray(size))
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


@dataclass(slots=True)
class Partial:
    data: memoryview
    pieces: int
    began: float
    arrived: set[int] = field(default_factory=set)


class Assembly:
    """The frames that have begun to arrive. They leave it whole, and in order."""

    def __init__(self) -> None:
        self._next = self._held_bytes = 0
        self._partial: dict[int, Partial] = {}

    def has_room_for(self, piece: Piece) -> bool:
        """Each connection brings its frames in order, so the next one is never behind this."""
        is_known = piece.frame <= self._next or piece.frame in self._partial
        return is_known or self._held_bytes + piece.frame_bytes < MAX_EARLY_BYTES

    def place_of(self, piece: Piece, now: float) -> memoryview | None:
        """None if it has come already."""
        if piece.frame < self._next:
            return None
        if (frame := self._partial.get(piece.frame)) is None:
            frame = Partial(room_for(piece.frame_bytes), piece.pieces, now)
            self._partial[piece.frame] = frame
            self._held_bytes += piece.frame_bytes + _UPKEEP_BYTES
        if (len(frame.data), frame.pieces) != (piece.frame_bytes, piece.pieces):
            raise BadFrame("sent a garbled frame (its pieces disagree on its size)")
        return None if piece.number in frame.arrived else frame.data[piece.span]

    def add(self, piece: Piece) -> None:
        """Its place is filled."""
        if frame := self._partial.get(piece.frame):
            frame.arrived.add(piece.number)

    def take(self) -> Partial | None:
        frame = self._partial.get(self._next)
        if frame is None or len(frame.arrived) < frame.pieces:
            return None
        del self._partial[self._next]
        self._next += 1
        self._held_bytes -= len(frame.data) + _UPKEEP_BYTES
        return frame
