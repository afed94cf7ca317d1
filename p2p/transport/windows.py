"""When to send padding, to keep a link's congestion windows open. No I/O.

QUIC spreads a window's worth of bytes over a round trip, so a small window delays every frame.
iroh's window does not shrink with idleness. But each lost packet cuts it, and it grows only while
more waits to be sent, which is never so for a lone frame that it can hold.
"""

from collections.abc import Sequence
from dataclasses import dataclass

PACKET_BYTES = 1200
MAX_BURST_BYTES = 256 * 1024
# From a window of this rate's worth, the pacer lets a connection send ten packets at once.
LOW_BYTES_PER_S = 1.5e6
WANTED_BYTES_PER_S = 2.5e6
MAX_RTT_S = 0.2  # further away the windows are no larger
MAX_ROUND_TRIPS = 12
REST_S = 10  # CUBIC grows fast again only some seconds after a loss
FULL_REST_S = 120
# All padding comes out of a budget, which starts full.
BUDGET_BYTES = 8e6
SHARE_OF_FRAMES = 0.25
IDLE_BYTES_PER_S = 1000


@dataclass(frozen=True)
class Path:
    """What QUIC knows of one connection."""

    direct: bool
    rtt_s: float  # smoothed, so with time spent in queues
    window_bytes: int
    sent_bytes: int
    losses: int
    address: str = ""
    lost_bytes: int = 0


def burst_bytes(paths: Sequence[Path], rtt_s: float) -> int:
    """How much each connection sends at once, before its pacer holds the rest back.

    That is 2 ms of its window, or if it is more, 10 ms of it up to ten packets.
    """
    bytes_per_s = min(path.window_bytes for path in paths) / max(rtt_s, 1e-4)
    burst = max(0.002 * bytes_per_s, min(0.01 * bytes_per_s, 10 * PACKET_BYTES))
    return int(min(max(burst, PACKET_BYTES), MAX_BURST_BYTES))


class Windows:
    def __init__(self, now: float) -> None:
        self._budget = BUDGET_BYTES
        self._looked_at = self._rest_until = self._began = now
        self._frame_bytes = 0
        self._rested_rtt_s = 0.0
        self._opening: dict[int, tuple[Path, int]] = {}  # how each began, and its padding so far

    @property
    def opening(self) -> bool:
        """If so, `padding` is due again in half a round trip."""
        return bool(self._opening)

    def change_path(self) -> None:
        self._opening, self._rest_until = {}, 0

    def padding(
        self, paths: Sequence[Path], rtt_s: float, frame_bytes: int, now: float
    ) -> dict[int, int]:
        """The bytes to send now, by connection. `frame_bytes` counts all frames so far."""
        earned = (frame_bytes - self._frame_bytes) * SHARE_OF_FRAMES
        earned += (now - self._looked_at) * IDLE_BYTES_PER_S
        self._budget = min(self._budget + earned, BUDGET_BYTES)
        self._frame_bytes, self._looked_at = frame_bytes, now
        queued = any(path.rtt_s > 1.25 * rtt_s + 0.005 for path in paths)
        span_s = min(rtt_s, MAX_RTT_S)
        if not self._opening:
            rested = now >= self._rest_until or rtt_s > 2 * self._rested_rtt_s + 0.005
            if queued or not rested:
                return {}
            low = LOW_BYTES_PER_S * span_s
            self._opening = {n: (p, 0) for n, p in enumerate(paths) if p.window_bytes < low}
            if self._budget < len(self._opening) * 2 * low:
                self._opening = {}
            if not self._opening:
                return {}
            self._began, self._rested_rtt_s = now, rtt_s
        self._rest_until = now + (FULL_REST_S if queued else REST_S)
        if queued or now - self._began > MAX_ROUND_TRIPS * rtt_s:
            self._opening = {}
        return self._feed(paths, WANTED_BYTES_PER_S * span_s)

    def _feed(self, paths: Sequence[Path], wanted: float) -> dict[int, int]:
        """Keep a window's worth waiting on each connection, until it is open or loses a packet."""
        sizes = {}
        for number, (first, padded) in list(self._opening.items()):
            path = paths[number]
            waiting = max(0, padded - (path.sent_bytes - first.sent_bytes))
            size = max(0, path.window_bytes - waiting)
            if path.window_bytes >= wanted or path.losses > first.losses or size > self._budget:
                del self._opening[number]
            elif size:
                self._budget -= size
                self._opening[number], sizes[number] = (first, padded + size), size
        return sizes
