"""Puts frames together from a link's connections."""

import time
from collections.abc import Callable, Sequence

from p2p.transport import frames
from p2p.transport.calls import Steps
from p2p.transport.frames import HEADER, BadFrame
from p2p.transport.streams import Inlet

# The event loop's timers come up to a millisecond late.
MIN_PAUSE_S = 0.001
MAX_PAUSE_S = 0.004

OnTimed = Callable[[int, float], None]


def receive(
    inlets: Sequence[Inlet], on_frame: Callable[[memoryview], None], on_timed: OnTimed
) -> Steps[None]:
    """Returns at the stream's clean end. `on_timed` gets each frame's size and time to arrive."""
    head = memoryview(bytearray(HEADER.size))
    while got := (yield from inlets[0].read_into(head)):
        began = round_began = time.monotonic()
        yield from _fill(inlets[0], head[got:], got, began)
        size, width = frames.size_and_width(head, len(inlets))
        frame = frames.room_for(size)
        for connection, start, end in frames.pieces(size, width):
            if connection == 0:
                round_began = time.monotonic()
            yield from _fill(inlets[connection], frame[start:end], HEADER.size + start, round_began)
        on_timed(size, time.monotonic() - began)
        on_frame(frame)
        del frame


def _fill(inlet: Inlet, room: memoryview, offset: int, began: float) -> Steps[None]:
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
            raise BadFrame(
                f"sent a truncated frame (the stream ended {offset + filled} bytes into it)"
            )
        filled += got
        reads += 1
