"""Which of a link's connections carry each piece of a frame, and how many it should have. No I/O.

CUBIC takes every lost packet for a full queue, so on a lossy path each connection crawls. While
packets are lost and no queue shows, a link uses more connections, and sends small frames twice.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from p2p.transport.frames import MAX_PIECE_BYTES, MAX_PIECES
from p2p.transport.windows import PACKET_BYTES, Path, burst_bytes

MAX_LANES = 32
MAX_DOUBLED_BYTES = 128 * 1024
MIN_RTT_S = 0.005  # Any nearer, a lost packet is soon made good.
LOSSY_S = 60  # after a loss
# More loss than this is taken for a full link, whose queue is too short to show.
MAX_LOSS = 0.03
_LOSS_BYTES = 1e6  # over which it is averaged
_WARY_TRIPS = 20  # after a queue, in which only the smallest frames go twice
_MIN_LOSSY_PIECE_BYTES = 3 * PACKET_BYTES  # A piece costs each end as much as many packets do.


@dataclass(slots=True)
class _Lane:
    path: Path | None = None
    bytes_per_s: float = 1e6
    unsent_bytes: int = 0
    free_at: float = 0.0


class Lanes:
    def __init__(self, count: int) -> None:
        self.wanted = self._least = count
        self._lanes = [_Lane() for _ in range(count)]
        self._rtt_s, self._burst_bytes = 0.0, PACKET_BYTES
        self._lossy_until = self._steady_until = self._wary_until = 0.0
        self._is_full = self._was_short = False
        self._sent_bytes = self._lost_bytes = 0.0

    def add(self) -> None:
        self._lanes.append(_Lane(bytes_per_s=10 * PACKET_BYTES / self._rtt_s))

    def needs_looks(self, now: float) -> bool:
        """Whether `look` is due every half of a round trip."""
        return now < self._lossy_until and (self._was_short or self._wait_s(now) > 0)

    def deal(self, size: int, now: float) -> tuple[int, list[tuple[int, int]]]:
        """How many pieces a frame is cut into; and in order, each lane with a piece for it."""
        lanes, is_lossy = self._lanes[: self.wanted], now < self._lossy_until
        if self._rtt_s < MIN_RTT_S:
            lanes = lanes[:1]
        count = min(1 + size // self._burst_bytes, len(lanes))
        if is_lossy:
            # Behind a queue small pieces gain nothing, and a large one can land on a slow lane.
            in_a_trip = self._rtt_s * sum(lane.bytes_per_s for lane in lanes) / len(lanes)
            share = min(self._wait_s(now) / self._rtt_s, 0.5)
            least = max(share * in_a_trip, self._burst_bytes, _MIN_LOSSY_PIECE_BYTES)
            count = max(min(count, math.ceil(size / least)), int(size / max(in_a_trip, least)))
        count = min(max(count, math.ceil(size / MAX_PIECE_BYTES), 1), MAX_PIECES)
        each = size // count + 1

        def done_at(lane: _Lane) -> float:
            return max(lane.free_at, now) + each / lane.bytes_per_s

        soonest = [(done_at(lane), number) for number, lane in enumerate(lanes)]
        heapq.heapify(soonest)
        most = _MIN_LOSSY_PIECE_BYTES if now < self._wary_until else MAX_DOUBLED_BYTES
        may_double = is_lossy and not self._is_full and size <= most
        dealt = []
        for piece in range(count):
            at, first = heapq.heappop(soonest)
            self._was_short |= is_lossy and at > now + self._rtt_s / 4
            taken = [first]
            if may_double and soonest and soonest[0][0] < now + self._rtt_s / 2:
                taken.append(heapq.heappop(soonest)[1])
            for number in taken:
                lane = lanes[number]
                lane.free_at, lane.unsent_bytes = done_at(lane), lane.unsent_bytes + each
                heapq.heappush(soonest, (done_at(lane), number))
                dealt.append((number, piece))
        return count, dealt

    def look(self, paths: Sequence[Path | None], rtt_s: float, now: float) -> None:
        """Take in what QUIC knows of each connection."""
        self._rtt_s = max(rtt_s, 1e-4)
        delays_s, sent, lost = [], 0, 0
        for lane, path in zip(self._lanes, paths, strict=True):
            before, lane.path = lane.path, path
            if path is None:
                continue
            if before is not None and (left := path.sent_bytes - before.sent_bytes) > 0:
                again = max(path.lost_bytes - before.lost_bytes, 0)
                sent, lost = sent + left, lost + again
                lane.unsent_bytes = max(lane.unsent_bytes - left + again, 0)
                delays_s.append(path.rtt_s)
            lane.bytes_per_s = path.window_bytes / max(path.rtt_s, self._rtt_s)
            lane.free_at = now + lane.unsent_bytes / lane.bytes_per_s
        if known := [path for path in paths[: self._least] if path]:
            self._burst_bytes = burst_bytes(known, rtt_s)
        if delays_s:
            self._judge(sorted(delays_s)[len(delays_s) // 2], sent, lost, now)

    def _judge(self, delay_s: float, sent: int, lost: int, now: float) -> None:
        kept = _LOSS_BYTES / (_LOSS_BYTES + sent)
        self._sent_bytes = kept * self._sent_bytes + sent
        self._lost_bytes = kept * self._lost_bytes + lost
        loses_much = self._lost_bytes > MAX_LOSS * self._sent_bytes + 10 * PACKET_BYTES
        # A loss shows a round trip after the queue that caused it.
        was_full = self._is_full
        self._is_full = loses_much or delay_s > 1.15 * self._rtt_s + 0.005
        if self._is_full:
            self._wary_until = now + _WARY_TRIPS * self._rtt_s
        if lost and not (self._is_full or was_full) and self._rtt_s > MIN_RTT_S and self._least > 1:
            self._lossy_until = now + LOSSY_S
        if now < self._steady_until:
            return
        wanted = self.wanted
        if self._is_full or now >= self._lossy_until:
            # Gently, as a queue takes several round trips to drain.
            self.wanted = max(wanted * 7 // 8, self._least)
        elif self._was_short and wanted <= len(self._lanes):
            self.wanted = min(wanted * 3 // 2, MAX_LANES)
        self._was_short = False
        if self.wanted != wanted:
            self._steady_until = now + 2 * self._rtt_s

    def _wait_s(self, now: float) -> float:
        return max(min(lane.free_at for lane in self._lanes[: self.wanted]) - now, 0)
