"""How many tokens to draft for a request: as many as pay for the time that they add to a trip."""

import bisect
import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np

# The chance that a draft is right before any was checked, for each class of `Odds`. A lookup's
# level 0 is a branch off its best match.
LOOKUP_PRIOR = (0.15, 0.2, 0.4, 0.7, 0.85, 0.93)
MODEL_PRIOR = (0.7, 0.7, 0.7, 0.7)
CANDIDATES = 3  # for one position of a tree

_PRIOR_WEIGHT = 6
_MEMORY = 200  # drafts in a class
_FADE = 0.98
# The model of a trip's time is rough, so a smaller gain may well be a loss.
MIN_GAIN = 1.05
_PASSES_KEPT = 7
_CONFIDENCES = 8
_PROBABILITIES = (0.0, 0.03, 0.07, 0.13, 0.2, 0.3, 0.45, 0.6, 0.8, 0.93, 1.0)


class Odds:
    """The chance that a draft is right, given that those before it were.

    It depends on the draft's level: the length of the matching text that it continues, or its
    place in a model's draft. Levels share a class up to each power of two.
    """

    def __init__(self, prior: Sequence[float]) -> None:
        self._prior = prior
        self._right = [0.0] * len(prior)
        self._tried = [0.0] * len(prior)

    def class_of(self, level: int) -> int:
        return min(level.bit_length(), len(self._prior) - 1)

    def chance(self, level: int) -> float:
        kind = self.class_of(level)
        believed = self._prior[kind] * _PRIOR_WEIGHT
        return (self._right[kind] + believed) / (self._tried[kind] + _PRIOR_WEIGHT)

    def record(self, level: int, drafted: int, accepted: int) -> None:
        """Drafts after the first wrong one were never judged."""
        for place in range(min(drafted, accepted + 1)):
            self.judge(level + place, place < accepted)

    def judge(self, level: int, is_right: bool) -> None:
        kind, keep = self.class_of(level), 1 - 1 / _MEMORY
        self._right[kind] = self._right[kind] * keep + is_right
        self._tried[kind] = self._tried[kind] * keep + 1

    def fade(self) -> None:
        """Drift back to the prior, so that drafting which was given up is tried again one day."""
        self._right = [count * _FADE for count in self._right]
        self._tried = [count * _FADE for count in self._tried]


class Candidates(Odds):
    """The same for a tree, by a draft's rank among its siblings and the drafter's probability."""

    def __init__(self) -> None:
        middles = [(low + high) / 2 for low, high in itertools.pairwise(_PROBABILITIES)]
        # Under the model's own noise, the drafter's pick is often right however unlikely it was.
        first = [[least + (1 - least) * p for p in middles] for least in (0.2, 0.45)]
        later = [[min(p, 0.4) for p in middles], [0.12] * len(middles)]
        super().__init__([chance for row in (*first, *later) for chance in row])

    def class_of(self, level: int) -> int:
        return level

    def kind(self, rank: int, probability: float, is_sampled: bool) -> int:
        inner = _PROBABILITIES[1:-1]
        return (2 * (rank > 0) + is_sampled) * (len(inner) + 1) + bisect.bisect(inner, probability)


class Calibration:
    """The chance that a draft is right, from the probability that the drafter itself gave it."""

    def __init__(self) -> None:
        # A drafter that is unsure between near-equals is right more often than it thinks.
        self._prior = _PRIOR_WEIGHT * np.linspace(0.25, 0.95, _CONFIDENCES)
        self._right, self._tried = np.zeros((2, _CONFIDENCES))

    @property
    def mean(self) -> float:
        believed = MODEL_PRIOR[0] * _PRIOR_WEIGHT
        return float((self._right.sum() + believed) / (self._tried.sum() + _PRIOR_WEIGHT))

    def chances(self, confidences: np.ndarray) -> np.ndarray:
        by_class = (self._right + self._prior) / (self._tried + _PRIOR_WEIGHT)
        return by_class[self._classes(confidences)]

    def record(self, confidences: np.ndarray, accepted: int) -> None:
        judged = self._classes(confidences[: accepted + 1])
        keep = (1 - 1 / (_CONFIDENCES * _MEMORY)) ** len(judged)
        self._right = self._right * keep + np.bincount(judged[:accepted], minlength=_CONFIDENCES)
        self._tried = self._tried * keep + np.bincount(judged, minlength=_CONFIDENCES)

    @staticmethod
    def _classes(confidences: np.ndarray) -> np.ndarray:
        return np.minimum(confidences * _CONFIDENCES, _CONFIDENCES - 1).astype(np.intp)


class DrafterTime:
    """What one forward pass of the drafter takes, under each load that has been seen."""

    def __init__(self) -> None:
        self._passes_s: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_PASSES_KEPT))

    def record(self, requests: int, pass_s: float) -> None:
        self._passes_s[requests.bit_length()].append(pass_s)

    def pass_s(self, requests: int) -> float:
        """A median, as prompts and first runs take far longer. Unknown, it is worth finding out."""
        for load in range(requests.bit_length(), 0, -1):
            if len(seen := self._passes_s[load]) >= 3:
                return statistics.median_low(seen)
        return 0.0


class DraftLengths:
    """The best length of a draft at each level, were every request to send one like it."""

    def __init__(self, odds: Odds, allowed: Iterable[int], round_s: Callable[[int], float]) -> None:
        """`round_s` gives the time in which all requests make a trip with drafts of a length."""
        self._odds = odds
        self._plain_s = round_s(0)
        self._round_s = {length: round_s(length) for length in allowed}
        self._best: dict[int, int] = {}

    def at(self, level: int) -> int:
        if level not in self._best:
            self._best[level] = self._choose(level)
        return self._best[level]

    def _choose(self, level: int) -> int:
        best, best_gain = 0, MIN_GAIN
        tokens = all_right = 1.0
        for length in range(1, max(self._round_s) + 1):
            all_right *= self._odds.chance(level + length - 1)
            tokens += all_right
            if round_s := self._round_s.get(length):
                gain = tokens * self._plain_s / round_s
                if gain > best_gain:
                    best, best_gain = length, gain
        return best
