"""What a step costs on a stage and on a link, fitted to the steps that have gone round."""

import statistics
from collections import deque

import numpy as np

from p2p.protocol.stamps import Hop, Trip, Work

# Until steps of different sizes have shown otherwise, this many tokens double a step's time.
_KNEE_TOKENS = 64
_KNEE_WEIGHT = 0.04
_FIRST_FIXED_S = 0.01
_FIRST_BYTE_S = 8 / 1e9

_KEPT_STEPS = 9
_SURE_STEPS = 3
_OUTLIER = 2.0
_HALF_LIFE_STEPS = 64
_OLDEST_WEIGHT = 0.03

_KEPT_TRIPS = 96
_LATENCY_TRIPS = 9
_FULL = 0.75  # of the time
_COARSE, _FINE = np.linspace(0, 1, 24), np.linspace(-1, 1, 17)
_FASTEST_BYTE_S = 8 / 100e9


class _Kind:
    """The last few steps of about one size."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, int, float]] = deque(maxlen=_KEPT_STEPS)
        self.summary: tuple[float, ...] = ()

    def add(self, work: Work, seconds: float, number: int) -> None:
        self._steps.append((*work, seconds))
        limit = _OUTLIER * statistics.median_low(step[2] for step in self._steps)
        usual = [step for step in self._steps if step[2] <= limit]
        means = (sum(column) / len(usual) for column in zip(*usual, strict=True))
        self.summary = (1, *means, len(self._steps), number)


class StepCost:
    """Seconds for a step: a fixed part, a part for each token, and one for each sampled token.

    A steady ring runs steps of one size, which cannot tell those apart. So each size keeps its own
    record, which fades and is never dropped.
    """

    def __init__(self, first_fixed_s: float = _FIRST_FIXED_S) -> None:
        self._first_fixed_s = first_fixed_s
        self._kinds: dict[tuple[int, int], _Kind] = {}
        self._steps = 0

    def add(self, work: Work, seconds: float) -> None:
        self._steps += 1
        key = work.tokens.bit_length(), round(2 * work.sampled / work.tokens)
        if key not in self._kinds:
            self._kinds[key] = _Kind()
        self._kinds[key].add(work, max(seconds, 1e-6), self._steps)

    def fit(self) -> np.ndarray:
        if not self._kinds:
            return self._first_fixed_s * np.array([1, 1 / _KNEE_TOKENS, 0])
        table = np.array([kind.summary for kind in self._kinds.values()])
        work, seconds, count, number = table[:, :3], *table[:, 3:].T
        fading = np.maximum(0.5 ** ((self._steps - number) / _HALF_LIFE_STEPS), _OLDEST_WEIGHT)
        rows = work * (np.sqrt(fading * count / _KEPT_STEPS) / seconds)[:, None]

        # A step that compiled a kernel is slow once. So a size that was seldom seen counts only if
        # it is not far slower than the others would have it.
        sure = count >= _SURE_STEPS
        if not sure.any():
            sure[np.argmin(seconds / (_KNEE_TOKENS + work[:, 1]))] = True
        while True:
            parts = _least_squares(rows[sure], seconds[sure], work[sure])
            likely = ~sure & (seconds <= _OUTLIER * (work @ parts))
            if not likely.any():
                return parts
            sure |= likely


def _least_squares(rows: np.ndarray, seconds: np.ndarray, work: np.ndarray) -> np.ndarray:
    """The parts of the cost, none negative. `rows` is `work`, weighted."""
    # Steps far smaller than any seen must not look cheap, or dozens leave before one is back.
    knee = max(_KNEE_TOKENS, work[:, 1].min())
    prior = np.array([[-1, knee, 0], [0, 0, knee]]) * _KNEE_WEIGHT / seconds.min()
    normal = rows.T @ rows + prior.T @ prior
    target = rows.T @ (rows[:, 0] * seconds)
    while (parts := np.linalg.solve(normal, target)).min() < 0:
        worst = np.argmin(parts * work.mean(axis=0))
        normal[worst, :] = normal[:, worst] = target[worst] = 0
        normal[worst, worst] = 1
    return parts


class Links:
    """Each link as a queue that takes a time for each byte, and the delay of all of them."""

    def __init__(self, count: int) -> None:
        self.latency_s = 0.0
        self.token_s = np.zeros(count)
        self._byte_s = np.full(count, _FIRST_BYTE_S)
        self._hops: deque[list[Hop]] = deque(maxlen=_KEPT_TRIPS)
        self._tokens: deque[int] = deque(maxlen=_KEPT_TRIPS)

    def add(self, trip: Trip) -> None:
        self._hops.append(trip.hops())
        self._tokens.append(trip.work.tokens)

    def fit(self) -> None:
        links = np.array(self._hops).transpose(1, 2, 0)  # by link, field and trip
        delays_s = np.zeros(len(self._hops))
        for rank, hops in enumerate(links):
            if len(self._hops) > _SURE_STEPS:
                self._byte_s[rank] = _byte_s(hops, self._byte_s[rank])
            # Round the ring, the offsets between the clocks cancel.
            delays_s += _delays(self._byte_s[rank : rank + 1], *hops)[0]
        latency_s = float(np.median(delays_s[-_LATENCY_TRIPS:]))

        _, arrived, size = links[:, :, -2 * _LATENCY_TRIPS :].transpose(1, 0, 2)
        sending_s = self._byte_s * size[:, 1:].sum(axis=1)
        if (sending_s > _FULL * (arrived[:, -1] - arrived[:, 0])).any():
            # A queue that never empties looks like distance, and more steps would lengthen it.
            latency_s = min(latency_s, self.latency_s)
        if latency_s < 0:
            # Steps got round sooner than these rates allow.
            step_s = self._byte_s @ size.mean(axis=1) + 1e-9
            self._byte_s *= max(1 + latency_s / step_s, 0.1)
        self.latency_s = max(latency_s, 0.0)
        self.token_s = self._byte_s * links[:, 2].sum(axis=1) / sum(self._tokens)


def _byte_s(hops: np.ndarray, known: float) -> float:
    """A link's rate, found by replaying its messages through queues of many rates.

    The right one leaves every message the same delay as the one before, whatever that delay is.
    """

    def best(rates: np.ndarray) -> float:
        errors = np.abs(np.diff(_delays(rates, *hops))).sum(axis=1)
        # Messages of one size that never queue fit any rate, and must not move the one known.
        noise = errors.min() / hops.shape[1] + 1e-6
        return float(rates[np.argmin(errors + 3 * noise * np.abs(np.log(rates / known)))])

    # The link cannot be slower than what it has delivered.
    _, arrived, size = hops
    slowest = max((arrived[-1] - arrived[0]) / max(size[1:].sum(), 1), _FASTEST_BYTE_S)
    coarse = slowest * (_FASTEST_BYTE_S / slowest) ** _COARSE
    fine = best(coarse) * (coarse[0] / coarse[1]) ** _FINE
    return best(np.clip(np.append(fine, known), _FASTEST_BYTE_S, slowest))


def _delays(
    byte_s: np.ndarray, left: np.ndarray, arrived: np.ndarray, size: np.ndarray
) -> np.ndarray:
    """By rate and message: from leaving the queue to arriving, plus the clocks' offset."""
    sending = np.outer(byte_s, size)
    sent = sending.cumsum(axis=1)
    return arrived - sent - np.maximum.accumulate(left - sent + sending, axis=1)
