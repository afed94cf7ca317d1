"""Times the paths from this member to the others, on the links that weights go by."""

import threading
import time
from collections.abc import Callable, Collection

from p2p.errors import P2PError
from p2p.node.pool.suppliers import Ask
from p2p.protocol import messages
from p2p.protocol.pool_messages import MAX_WANTED_BYTES, Path, Want

_PINGS = 3
_FIRST_BYTES = 2**16
# A rate is the path's own once sending takes this long, and so many round trips more: those in
# which a new connection's window would grow to hold it all.
_LONG_ENOUGH_S, _WINDOW_TRIPS = 0.2, 3
_RATES = 6  # so many paths are timed for their rate too. The limit is mostly at one's own end
_AT_ONCE = 4
_ANSWER_S = 60
_AGAIN_S, _AT_LEAST_EVERY_S = 5, 600  # for a path that is not direct


class Survey:
    def __init__(self, ask: Ask, on_change: Callable[[], None]) -> None:
        self.paths: dict[str, Path] = {}  # replaced, and never changed
        self._ask, self._on_change = ask, on_change
        self._due: dict[str, tuple[float, float]] = {}  # when, and the pause before that
        self._timing: set[str] = set()
        self._alone, self._noting = threading.Lock(), threading.Lock()

    def cover(self, nodes: Collection[str]) -> None:
        """Call it now and then. The first of `nodes` are timed first."""
        with self._noting:
            if self.paths.keys() - nodes:
                self.paths = {node: path for node, path in self.paths.items() if node in nodes}
            self._due = {node: self._due.get(node, (0, _AGAIN_S / 2)) for node in nodes}
            for node, (at, _) in self._due.items():
                is_known = node in self.paths and self.paths[node].direct
                is_due = not is_known and at <= time.monotonic() and node not in self._timing
                if is_due and len(self._timing) < _AT_ONCE:
                    self._timing.add(node)
                    threading.Thread(target=self._time, args=(node,), daemon=True).start()

    def _time(self, node: str) -> None:
        try:
            rtt_s, direct = min(self._round_trip(node, 0) for _ in range(_PINGS))
            rates = sum(
                bool(path.bytes_per_s) for other, path in self.paths.items() if other != node
            )
            path = Path(rtt_s, self._rate(node, rtt_s) if rates < _RATES else None, direct)
        except (P2PError, TimeoutError):
            path = Path(None, None, False)
        with self._noting:
            self._timing.remove(node)
            if node in self._due:
                pause_s = min(2 * self._due[node][1], _AT_LEAST_EVERY_S)
                self._due[node] = time.monotonic() + pause_s, pause_s
                self.paths = self.paths | {node: path}
        self._on_change()

    def _rate(self, node: str, rtt_s: float) -> float:
        size, enough_s = _FIRST_BYTES, _LONG_ENOUGH_S + _WINDOW_TRIPS * rtt_s
        with self._alone:
            while True:
                sending_s = self._round_trip(node, size)[0] - rtt_s
                if sending_s > enough_s or size == MAX_WANTED_BYTES:
                    return max(size / max(sending_s, 1e-3), 1)
                size *= 4

    def _round_trip(self, node: str, size: int) -> tuple[float, bool]:
        started, question = time.monotonic(), b"".join(messages.encode(Want("", None, 0, size)))
        _, direct = self._ask(node, question).result(_ANSWER_S)
        return time.monotonic() - started, direct
