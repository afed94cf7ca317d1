"""Limits on users' values, and the words that errors about them use."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from functools import lru_cache
from typing import Any

from p2p.errors import P2PError

MAX_INT = 2**63 - 1
MAX_ROW_CHARS = 1 << 24
MAX_DEPTH = 100
TOO_LONG = f"the row is longer than {MAX_ROW_CHARS:,} characters."
TOO_DEEP = f"the row nests more than {MAX_DEPTH} levels deep."


class BadValue(Exception):
    """What is wrong with a value. `located` adds where it stands."""


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except BadValue as problem:
        raise P2PError(f"{where}: {problem}") from None


def show(value: Any) -> str:
    """A short form of a user's value that is safe to print."""
    spelled = json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True)
    spelled = spelled if len(spelled) <= 60 else spelled[:57] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in spelled)


def show_all(names: Iterable[str], most: int = 10) -> str:
    shown = [show(name) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def wrong(name: str, wanted: str, value: Any) -> BadValue:
    return BadValue(f'"{name}" must be {wanted}, not {show(value)}.')


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong(name, "an object", value)
    return value


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    """Tables export a cell that has no value as null, so null means "not given"."""
    return {key: value for key, value in values.items() if value is not None}


def leaves(value: Any, max_depth: int = MAX_DEPTH) -> Iterator[tuple[Any, Any]]:
    """Every (key, value) at any depth; the key of a list's item is None."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        pairs = [
            pair
            for node in level
            for pair in (node.items() if isinstance(node, dict) else ((None, x) for x in node))
        ]
        yield from pairs
        if not (level := [child for _, child in pairs if isinstance(child, dict | list)]):
            return
    raise BadValue(f"a value nests more than {max_depth} levels deep.")


def finite(value: Any, minus_infinity: float | None = None) -> Any:
    """A copy with null for the numbers that JSON cannot spell."""
    if isinstance(value, dict):
        return {key: finite(each, minus_infinity) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each, minus_infinity) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return minus_infinity if value < 0 else None
    return value


def suggest(name: str, known: Iterable[str]) -> str:
    """For a name that is certainly wrong."""
    folded = {each.casefold(): each for each in known}
    if close := get_close_matches(name.casefold(), folded, 1):
        return f"Did you mean {show(folded[close[0]])}?"
    return f"It has {show_all(folded.values()) or 'none'}."


@lru_cache(maxsize=4096)
def near_miss(key: str, known: tuple[str, ...]) -> str | None:
    """The known key that `key` misspells, for a key that may as well be the user's own.

    A short key is one letter away from ordinary column names ("step", "speed", "top_a").
    """
    typed, misses = _letters(str(key)), []
    for name in known:
        meant = _letters(name)
        allowed = 1 if len(meant) < 11 else 2
        if len(meant) <= 2 or abs(len(typed) - len(meant)) > allowed:
            continue
        shared = sum(m.size for m in SequenceMatcher(None, typed, meant).get_matching_blocks())
        unmatched = len(typed) + len(meant) - 2 * shared
        is_swap = typed[0] == meant[0] and sorted(typed) == sorted(meant)
        if unmatched <= allowed + 1 and (len(meant) > 4 or is_swap or typed == meant + "s"):
            misses.append((unmatched, name))
    return min(misses)[1] if misses else None


def _letters(key: str) -> str:
    return "".join(filter(str.isalnum, key.lower()))
