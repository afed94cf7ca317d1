"""Drafts a request's next tokens from what followed the same tokens earlier in it."""

from collections import defaultdict
from collections.abc import Sequence

LONGEST_MATCH = 16
# A search goes back this far, which bounds what it adds to a step.
WINDOW_TOKENS = 32768
_MAX_PLACES = 24  # that are read for other continuations


class Lookup:
    """One request's tokens, each as a character, so that `str.rfind` does the searching."""

    def __init__(self) -> None:
        self._text = ""
        self._count = 0

    def draft(self, tokens: Sequence[int], most: int) -> tuple[list[int], int]:
        """What came after the latest of the longest earlier matches, and that match's length.

        `tokens` are all of the request's, and begin with those of the last call.
        """
        fresh = tokens[max(self._count, len(tokens) - WINDOW_TOKENS) :]
        text = self._text = (self._text + "".join(map(chr, fresh)))[-WINDOW_TOKENS:]
        self._count = len(tokens)

        matched, end = 0, len(text) - 1
        while matched < LONGEST_MATCH:
            # A longer match is also a shorter one, so it cannot end later than that did.
            start = text.rfind(text[-matched - 1 :], 0, end)
            if start < 0:
                break
            matched += 1
            end = start + matched
        if not matched:
            return [], 0
        return self._from(end, most), matched

    def others(self, taken: int, count: int, most: int) -> list[list[int]]:
        """After `draft`: what followed the last token, but for `taken`, commonest first."""
        text, ends = self._text, defaultdict[int, list[int]](list)
        start = len(text) - 1
        for _ in range(_MAX_PLACES):
            if (start := text.rfind(text[-1], 0, start)) < 0:
                break
            ends[ord(text[start + 1])].append(start + 1)
        ends.pop(taken, None)
        commonest = sorted(ends.values(), key=len, reverse=True)[:count]
        return [self._from(each[0], most) for each in commonest]

    def _from(self, end: int, most: int) -> list[int]:
        following = self._text[end : end + most]
        # A match near the end means that the text repeats itself.
        return list(map(ord, (following * (most // len(following) + 1))[:most]))
