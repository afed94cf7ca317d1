"""Puts frames together from a link's connections, so that none waits for another's lost packet."""

import time
from collections.abc import Callable

from p2p.transport.calls import Steps
from p2p.transport.frames import HEADER, Assembly, BadFrame, Piece
from p2p.transport.lanes import MAX_DOUBLED_BYTES
from p2p.transport.streams import Inlet

# The event loop's timers come up to a millisecond late.
MIN_PAUSE_S = 0.001
MAX_PAUSE_S = 0.004


class Receiver:
    def __init__(
        self, on_frame: Callable[[memoryview], None], on_timed: Callable[[int, float], None]
    ) -> None:
        """`on_timed` gets each frame's size and time to arrive."""
        self._on_frame, self._on_timed = on_frame, on_timed
        self._assembly = Assembly()
        self._may_deliver = True

    def read(self, inlet: Inlet) -> Steps[None]:
        """Returns, on one of the connections, at the link's clean end."""
        assembly, head = self._assembly, memoryview(bytearray(HEADER.size))
        while True:
            got = yield from inlet.read_into(head)
            began = time.monotonic()
            yield from _fill(inlet, head[got:], began)
            piece = Piece.unpack(head)
            while not assembly.has_room_for(piece):
                yield MAX_PAUSE_S
            yield from self._read_piece(inlet, piece, began)
            while self._may_deliver and (frame := assembly.take()):
                self._may_deliver = False  # for good, if this is the end or is not taken
                if not frame.pieces:
                    return
                self._on_timed(len(frame.data), time.monotonic() - frame.began)
                self._on_frame(frame.data)
                self._may_deliver = True

    def _read_piece(self, inlet: Inlet, piece: Piece, began: float) -> Steps[None]:
        place = self._assembly.place_of(piece, began)
        if place is not None and piece.frame_bytes > MAX_DOUBLED_BYTES:
            yield from _fill(inlet, place, began)
        else:  # Its double may complete the frame first, and then that is no longer ours to write.
            aside = memoryview(bytearray(piece.span.stop - piece.span.start))
            yield from _fill(inlet, aside, began)
            if (place := self._assembly.place_of(piece, began)) is not None:
                place[:] = aside
        self._assembly.add(piece)


def _fill(inlet: Inlet, room: memoryview, began: float) -> Steps[None]:
    """While much is missing it pauses, for well under the time that will take at the rate so far.

    Otherwise the thread would wake, and take the GIL, for every few packets.
    """
    filled = reads = 0
    while filled < len(room):
        if reads > 1:
            rest_s = (time.monotonic() - began) * (len(room) - filled) / filled
            if rest_s / 3 > MIN_PAUSE_S:
                yield min(rest_s / 3, MAX_PAUSE_S)
        if not (got := (yield from inlet.read_into(room[filled:]))):
            raise BadFrame("sent a truncated frame (a stream ended before its link did)")
        filled += got
        reads += 1
