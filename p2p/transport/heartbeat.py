"""What a link's heartbeats carry, and so tell of the round trip and the rate. No I/O."""

import struct
from collections import deque

# The sender's clock; the last clock that it heard, plus the time since; the rate that it sees;
# and the tag by which it takes more connections for this link.
BEAT = struct.Struct("<QQQQ")
MAX_RTT_S = 60
BACKED_UP_S = 0.01  # beats that are heard closer together have waited for us
SAMPLES = 30
QUIET_SAMPLES = 4
QUIET_BYTES = 64 * 1024  # between two samples: too few to stand in a queue for long
MIN_TIMED_BYTES = 64 * 1024
SILENCE_HALF_LIFE_S = 1800
TIMED_BYTES = 8 * 2**20  # the rate is that of about this many bytes


class Heartbeat:
    def __init__(self, tag: int = 0) -> None:
        self.tag, self.peers_tag = tag, 0
        self.smoothed_rtt_s = 0.0  # QUIC's own, which is slow to change and counts queues
        self._least_s: float | None = None
        self.bytes_per_s: float | None = None
        self._samples_s: deque[float] = deque(maxlen=SAMPLES)
        self._heard: tuple[int, float] | None = None
        self._quiet = self._traffic_bytes = 0
        self._timed_bytes = self._timed_s = 0.0

    @property
    def rtt_s(self) -> float:
        """A held GIL makes heartbeats late, but not QUIC's acknowledgements: they set a limit."""
        least_s = self._least_s
        return min(least_s, 2 * self.smoothed_rtt_s + 0.001) if least_s else self.smoothed_rtt_s

    def beat(self, now: float) -> bytes:
        echo = min(self._heard[0] + _us(now - self._heard[1]), 2**63) if self._heard else 0
        rate = self._timed_bytes / self._timed_s if self._timed_s else 0
        return BEAT.pack(_us(now), echo, int(rate), self.tag)

    def hear(self, beat: bytes, now: float, traffic_bytes: int) -> None:
        """Queues only add time, so the least sample counts. On a quiet link old ones go sooner."""
        if len(beat) != BEAT.size:
            return
        clock, echo, rate, self.peers_tag = BEAT.unpack(beat)
        backed_up = self._heard is not None and now - self._heard[1] < BACKED_UP_S
        self._heard, self.bytes_per_s = (clock, now), float(rate) or None
        if backed_up:
            return
        self._quiet = self._quiet + 1 if traffic_bytes - self._traffic_bytes < QUIET_BYTES else 0
        self._traffic_bytes = traffic_bytes
        if echo and 0 < (sample_s := now - echo / 1e6) < MAX_RTT_S:
            self._samples_s.append(sample_s)
            while len(self._samples_s) > QUIET_SAMPLES <= self._quiet:
                self._samples_s.popleft()
            self._least_s = min(self._samples_s)

    def change_path(self) -> None:
        self._samples_s.clear()
        self._least_s = None

    def time_frame(self, size: int, seconds: float) -> None:
        """Note how long a frame from the peer took, from its first byte to its last."""
        if size >= MIN_TIMED_BYTES:
            kept = max(0, 1 - size / TIMED_BYTES)
            self._timed_bytes = self._timed_bytes * kept + size
            self._timed_s = self._timed_s * kept + seconds


class Silence:
    """How long a link may be silent. One that has been steady and quick is given less time."""

    def __init__(self, least_s: float, most_s: float) -> None:
        self.lasted_s = 0.0
        self._least_s, self._most_s = least_s, most_s
        self._longest_s = 0.0  # of the silences that ended, which are slowly forgotten

    def tick(self, seconds: float, heard: bool) -> None:
        if heard:
            fading = 0.5 ** (seconds / SILENCE_HALF_LIFE_S)
            self._longest_s, self.lasted_s = max(self._longest_s * fading, self.lasted_s), 0.0
        else:
            self.lasted_s += seconds

    def limit_s(self, rtt_s: float) -> float:
        """`rtt_s` includes the time in queues."""
        return min(max(self._least_s, 6 * self._longest_s, 8 * rtt_s), self._most_s)


def _us(seconds: float) -> int:
    return int(seconds * 1e6)
