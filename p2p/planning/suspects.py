"""Finds the request that ends a stage's process, among those that shared its steps.

After a stage has died, the requests that were in flight run alone, one after another, until each
has a few more tokens. One that is alone in flight when the same stage dies again is the cause.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

# The first comes from computing the request again as a prompt, and the second from decoding.
TRIAL_TOKENS = 2
# Nothing else runs during a trial, and most stages die through no request's fault.
MAX_FIRST_TRIALS = 32


class _Charge(NamedTuple):
    stages: Set[int]  # that died with the request in flight
    until: int  # the number of output tokens that clears it


class Suspects:
    def __init__(self) -> None:
        self._charges: dict[str, _Charge] = {}
        self._trials: list[str] = []

    def stages_died(self, stages: Set[int], in_flight: Mapping[str, int]) -> str | None:
        """Returns the request to blame, if it is known.

        `in_flight` has the output tokens of each request in an unanswered step, oldest step first.
        """
        again = [id_ for id_, tokens in in_flight.items() if self._is_again(id_, tokens, stages)]
        if again and len(in_flight) == 1:
            return again[0]
        # What ends a stage is most often in a request's prompt or sampling values.
        likeliest = sorted(in_flight, key=lambda id_: in_flight[id_] > 0)[:MAX_FIRST_TRIALS]
        self._trials = list(dict.fromkeys([*again, *likeliest, *self._trials]))
        kept = {id_: self._charges[id_] for id_ in self._trials if id_ not in in_flight}
        self._charges = kept | {
            id_: _Charge(stages, tokens + TRIAL_TOKENS) for id_, tokens in in_flight.items()
        }
        return None

    @property
    def on_trial(self) -> str | None:
        """The only request that may run now."""
        return self._trials[0] if self._trials else None

    def review(self, tokens: int | None) -> bool:
        """Whether the trial is over, given its request's output tokens, or None if it has ended."""
        if is_over := tokens is None or tokens >= self._charges[self._trials[0]].until:
            del self._trials[0]
        return is_over

    def _is_again(self, id_: str, tokens: int, stages: Set[int]) -> bool:
        charge = self._charges.get(id_)
        return charge is not None and tokens < charge.until and bool(charge.stages & stages)
