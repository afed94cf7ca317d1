"""The cost model with times that were fitted to a running ring."""

from dataclasses import dataclass, replace

import numpy as np

from p2p.planning.cost import CostModel, Load

MIN_CHUNK_TOKENS = 32

_PIECES = np.unique(np.geomspace(1, 4096, 96).round())
_AS_GOOD = 1.005
_LINK_HOPE = 0.6
_STEEPEST_TAPER, _FLATTEST_TAPER = 0.5, 0.95


@dataclass(frozen=True)
class Fitted(CostModel):
    """The first and last servers are those stages."""

    costs: np.ndarray  # for each server: seconds for a step, for a token, and for a sampled token
    latency_s: float
    links: slice  # their rows

    def drafting(self, seconds: float) -> "Fitted":
        """With a drafter that adds so long to each step of the last stage."""
        costs = self.costs.copy()
        costs[-1, 0] += seconds
        return replace(self, costs=costs)

    def serving_s(self, tokens: np.ndarray | float, sampled: np.ndarray | float) -> np.ndarray:
        return self.costs[:, :1] + self.costs[:, 1:2] * tokens + self.costs[:, 2:] * sampled

    def quickest_chunk(self, load: Load, max_steps: int, max_tokens: int, budget: int) -> float:
        """The next piece of the prompts, to get them through soonest within these limits in flight.

        Small pieces pay the fixed cost often. A large one leaves the later servers idle at the
        start, and the earlier ones at the end.
        """
        total = load.prompt_tokens
        sizes = np.ceil(total / _PIECES).clip(min(MIN_CHUNK_TOKENS, total), budget)
        # A link's time includes copying at its ends, which the next message need not wait for. If
        # it can carry more than it seems to, only larger pieces will show that.
        haste = np.ones((len(self.costs), 1))
        haste[self.links] = _LINK_HOPE
        total_s = self.prompts_s(total, sizes, np.minimum(max_steps, max_tokens // sizes), haste)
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
