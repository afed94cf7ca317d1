"""How long work takes to go round a ring whose costs are known. Arrays hold the choices tried."""

from typing import NamedTuple

import numpy as np

MIN_CHUNK_TOKENS = 32

# How sharp the corner is between waiting for the trip and waiting for the slowest server. Times
# vary, so close to the corner a ring waits for both.
_SHARPNESS = 16
_PIECES = np.unique(np.geomspace(1, 4096, 96).round())
_AS_GOOD = 1.005
_LINK_HOPE = 0.6
_STEEPEST_TAPER, _FLATTEST_TAPER = 0.5, 0.95


class Load(NamedTuple):
    """What there is to do."""

    decoding: int  # requests past their prompt, in flight or not
    tokens_each: float = 1  # that one of those takes on a trip: more with drafts
    unsent: int = 0  # prompt tokens that could start now
    sent: int = 0  # those that went just before them

    @property
    def prompt_tokens(self) -> int:
        """What has left counts too, so that a prompt's pieces all follow one plan."""
        return self.unsent and self.unsent + self.sent


class Ring(NamedTuple):
    """Servers that each work on one step at a time, and the delay between them.

    A server is a stage, a link, or rank 0's own thread. The first and last rows are those stages.
    """

    costs: np.ndarray  # for each server: seconds for a step, for a token, and for a sampled token
    latency_s: float
    links: slice = slice(0)  # their rows

    def drafting(self, seconds: float) -> "Ring":
        """With a drafter that adds so long to each step of the last stage."""
        costs = self.costs.copy()
        costs[-1, 0] += seconds
        return self._replace(costs=costs)

    def serving_s(self, tokens: np.ndarray | float, sampled: np.ndarray | float) -> np.ndarray:
        """By server, then by step."""
        return self.costs[:, :1] + self.costs[:, 1:2] * tokens + self.costs[:, 2:] * sampled

    def round_s(self, depths: np.ndarray, load: Load, chunks: np.ndarray | float = 0) -> np.ndarray:
        """At each depth, the time in which every step in flight goes round once."""
        largest = np.ceil(load.decoding / depths) * load.tokens_each
        trip_s = self.latency_s + self.serving_s(largest + chunks, largest).sum(axis=0)
        mean = load.decoding * load.tokens_each / depths
        mean_chunks = np.minimum(chunks, load.prompt_tokens / depths)
        busiest_s = depths * self.serving_s(mean + mean_chunks, mean).max(axis=0)
        return (trip_s**_SHARPNESS + busiest_s**_SHARPNESS) ** (1 / _SHARPNESS)

    def holds(self, tokens: float, sampled: float) -> int:
        """How many such steps can be in flight with none waiting in a queue."""
        serving_s = self.serving_s(tokens, sampled)
        return int((self.latency_s + serving_s.sum()) / serving_s.max())

    def quickest_chunk(self, load: Load, most_steps: int, most_tokens: int, budget: int) -> float:
        """The next piece of the prompts, to get them through soonest within these limits in flight.

        Small pieces pay the fixed cost often. A large one leaves the later servers idle at the
        start, and the earlier ones at the end.
        """
        total = load.prompt_tokens
        sizes = np.ceil(total / _PIECES).clip(min(MIN_CHUNK_TOKENS, total), budget)
        serving_s = self.serving_s(sizes, 0)
        trip_s = self.latency_s + serving_s.sum(axis=0)
        # A link's time includes copying at its ends, which the next message need not wait for. If
        # it can carry more than it seems to, only larger pieces will show that.
        serving_s[self.links] *= _LINK_HOPE
        at_once = np.minimum(most_steps, most_tokens // sizes)
        apart_s = np.maximum(serving_s.max(axis=0), trip_s / at_once)
        total_s = trip_s + (np.ceil(total / sizes) - 1) * apart_s
        size = float(sizes[total_s <= _AS_GOOD * total_s.min()].min())
        size = min(self._tapered(load) or size, 1.5 * size)
        # A sliver left over would cost a step of its own.
        return min(max(size, load.unsent) if load.unsent < 1.45 * size else size, budget)

    def _tapered(self, load: Load) -> float | None:
        """Behind a slowest first stage, pieces can shrink as fast as the others catch up.

        That stage's work is the same, and the last piece, which it cannot overlap, is small.
        """
        (fixed_s, token_s, _), later_token_s = self.costs[0], self.costs[1:, 1]
        if later_token_s.max() >= _FLATTEST_TAPER * token_s:
            return None
        ratio = max(later_token_s.max() / token_s, _STEEPEST_TAPER)
        pieces = np.arange(1, 65)
        lasts = load.prompt_tokens * (1 - ratio) * ratio ** (pieces - 1) / (1 - ratio**pieces)
        last = lasts[np.argmin(pieces * fixed_s + later_token_s.sum() * lasts)]
        return max(float(np.ceil(ratio * last + (1 - ratio) * load.unsent)), MIN_CHUNK_TOKENS)

    def largest_chunks(self, depths: np.ndarray, load: Load, round_s: float) -> np.ndarray:
        """At each depth, the most prompt tokens in every step that keep a round this short."""
        sampled = np.ceil(load.decoding / depths) * load.tokens_each
        serving_s = self.serving_s(sampled, sampled)
        token_s = self.costs[:, 1:2] + 1e-12
        on_the_trip = (round_s - self.latency_s - serving_s.sum(axis=0)) / token_s.sum()
        in_queues = ((round_s / depths - serving_s) / token_s).min(axis=0)
        return np.minimum(on_the_trip, in_queues)
