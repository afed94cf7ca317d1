"""Which replica gets a request: the least loaded, unless one not far behind has its prefix."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

# A prompt is compared at these lengths, in bytes. Less than the first saves too little prefill.
_LENGTHS = tuple(256 << doublings for doublings in range(10))
_REMEMBERED = 16384
_LEAD = 2  # requests, and a quarter of the least load on top

Marks = tuple[int, ...]


def marks_of(prompt: bytes) -> Marks:
    """Two prompts share as many leading marks as they share lengths."""
    return tuple(hash(prompt[:length]) for length in _LENGTHS if length <= len(prompt))


class Prefixes:
    """What a replica was sent lately, and so is likely to have in its prefix cache."""

    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def add(self, marks: Marks) -> None:
        for mark in marks:
            self._seen[mark] = None
            self._seen.move_to_end(mark)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)

    def shared(self, marks: Marks) -> int:
        return sum(mark in self._seen for mark in marks)


class Candidate(Protocol):
    prefixes: Prefixes
    is_full: bool  # its KV cache is, and requests wait there

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


def choose(candidates: Sequence[C], marks: Marks) -> C:
    """A longer shared prefix saves more, so each doubling is worth one more request of lead."""
    roomy = [each for each in candidates if not each.is_full] or candidates
    least = min(each.load for each in roomy)

    def rank(each: C) -> tuple[int, int]:
        shared = each.prefixes.shared(marks)
        pays = each.load - least <= _LEAD + least // 4 + shared
        return -shared * pays, each.load

    return min(roomy, key=rank)
