"""Checks of single JSON values, and the words that their errors use."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from p2p.errors import P2PError

# Takes a value's name and the value; returns the value in its plain form or raises BadValue.
Check = Callable[[str, Any], Any]

MAX_INT = 2**63 - 1
MAX_TOKEN_ID = 2**31 - 1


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
    spelled = json.dumps(value, ensure_ascii=False, default=repr)
    spelled = spelled if len(spelled) <= 60 else spelled[:57] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in spelled)


def show_all(names: Iterable[str], most: int = 10) -> str:
    shown = [show(name) for name in names]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def wrong(name: str, wanted: str, value: Any) -> BadValue:
    return BadValue(f'"{name}" must be {wanted}, not {show(value)}.')


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, "true or false", value)
    return value


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    return value


def text(name: str, value: Any) -> str:
    if not string(name, value):
        raise BadValue(f'"{name}" is empty.')
    return value


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong(name, "an object", value)
    return value


def integer(low: int, high: int = MAX_INT) -> Check:
    def check(name: str, value: Any) -> int:
        # A data frame writes 16 as 16.0 once its column has a gap.
        whole = int(value) if type(value) is float and value.is_integer() else value
        if type(whole) is not int:
            raise wrong(name, "a whole number", value)
        if whole < low:
            raise wrong(name, f"at least {low}", value)
        if whole > high:
            raise wrong(name, f"at most {high}", value)
        return whole

    return check


def number(low: float, high: float, *, above: bool = False) -> Check:
    """With `above`, `low` itself is out of range."""
    wanted = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"

    def check(name: str, value: Any) -> float:
        if type(value) not in (int, float) or not low <= value <= high or (above and value == low):
            raise wrong(name, f"a number {wanted}", value)
        return float(value)

    return check


def list_of(item: Check, *, empty: bool = True) -> Check:
    def check(name: str, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple) or not (value or empty):
            raise wrong(name, "a list" if empty else "a list of one item or more", value)
        return [item(f"{name}[{index}]", each) for index, each in enumerate(value)]

    return check


def fields(name: str, value: Any, checks: Mapping[str, Check]) -> dict[str, Any]:
    """Check an object that may hold only the keys of `checks`."""
    checked = {}
    for key, each in without_nulls(mapping(name, value)).items():
        if key not in checks:
            meant = near_miss(key, tuple(checks))
            hint = f'Did you mean "{meant}"?' if meant else f"It takes {show_all(checks)}."
            raise BadValue(f'"{name}" has an unknown key {show(key)}. {hint}')
        checked[key] = checks[key](f"{name}.{key}", each)
    return checked


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    """Tables export a cell that has no value as null, so null means "not given"."""
    return {key: value for key, value in values.items() if value is not None}


def leaves(name: str, value: Any, max_depth: int) -> Iterator[tuple[Any, Any]]:
    """Every (key, value) at any depth; the key of a list's item is None."""
    level = [value]
    for _ in range(max_depth):
        below = []
        for node in level:
            pairs = node.items() if isinstance(node, dict) else ((None, each) for each in node)
            for key, child in pairs:
                yield key, child
                if isinstance(child, dict | list):
                    below.append(child)
        if not (level := below):
            return
    raise BadValue(f"{name} nests more than {max_depth} levels deep.")


def finite(value: Any, minus_infinity: float | None = None) -> Any:
    """A copy with null for the numbers that JSON cannot spell."""
    if isinstance(value, dict):
        return {key: finite(each, minus_infinity) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each, minus_infinity) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return minus_infinity if value < 0 else None
    return value


@lru_cache(maxsize=4096)
def near_miss(key: str, known: tuple[str, ...]) -> str | None:
    """The known key that `key` misspells, if any.

    A short key is one letter away from ordinary column names ("step", "speed", "idx"), so the
    shorter the key, the closer a miss has to be.
    """
    typed = _letters(key)
    misses = []
    for name in known:
        meant = _letters(name)
        if len(meant) <= 2 or abs(len(typed) - len(meant)) > 2:
            continue
        if len(set(typed) ^ set(meant)) > 4:  # A quick way to tell that two edits cannot do.
            continue
        distance = _edits(typed, meant)
        if len(meant) <= 4:
            swapped = distance == 1 and sorted(typed) == sorted(meant)
            close = typed in (meant, meant + "s") or swapped
        else:
            close = distance <= (1 if len(meant) < 11 else 2)
        if close:
            misses.append((distance, name))
    return min(misses)[1] if misses else None


def _letters(key: str) -> str:
    return "".join(filter(str.isalnum, key.lower()))


def _edits(a: str, b: str) -> int:
    """How many letters to add, drop, change or swap with a neighbour to turn `a` into `b`."""
    table = [[i + j for j in range(len(b) + 1)] for i in range(len(a) + 1)]
    for i, x in enumerate(a, 1):
        for j, y in enumerate(b, 1):
            best = min(table[i - 1][j] + 1, table[i][j - 1] + 1, table[i - 1][j - 1] + (x != y))
            if i > 1 and j > 1 and x == b[j - 2] and y == a[i - 2]:
                best = min(best, table[i - 2][j - 2] + 1)
            table[i][j] = best
    return table[-1][-1]
