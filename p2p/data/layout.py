"""Which columns hold the id and the input. The first rows decide, so a wrong name fails at once."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

import msgspec

from p2p.data.function import UserFunction
from p2p.data.source import Mark, Source
from p2p.data.spec import Data
from p2p.data.text import check_characters
from p2p.data.values import BadValue, show, show_all, suggest, wrong
from p2p.errors import P2PError

ID_COLUMNS = ("custom_id", "id")
INPUT_COLUMNS = ("prompt", "messages")

_FIRST_ROWS = 1000
_TRIAL_CALLS = 10


class Layout(msgspec.Struct, frozen=True):
    id_column: str | None  # None: a row's id is its position
    ids_are_optional: bool  # true unless their column was named
    function_makes_ids: bool
    input_columns: list[str]
    columns: list[str]  # of the rows that the user function returns, if there is one

    def id_of(self, row: dict[str, Any]) -> str | int | None:
        """None if its position is to serve."""
        name = self.id_column
        assert name is not None
        value = row.get(name)
        if value is None and self.ids_are_optional:
            name = next((each for each in ID_COLUMNS if row.get(each) is not None), name)
            # A line of a batch file is of no use without its id.
            if (value := row.get(name)) is None and not isinstance(row.get("body"), dict):
                return None
        if type(value) is str and value:
            check_characters(value)
            return value
        if value is None or type(value) is str:
            raise BadValue(f"the row has no {show(name)}. Give each row an id.")
        # A data frame writes 16 as 16.0 once its column has a gap; past 2**53 digits are lost.
        if type(value) is float and value.is_integer() and abs(value) < 2**53:
            return int(value)
        if type(value) is not int:
            raise wrong(name, "a string or a whole number", value)
        return value


def find_layout(data: Data, source: Source, function: UserFunction | None) -> Layout:
    stored = columns = _keys(row for _, row in _first_rows(source))
    id_column, made = _id_column(data, stored), False
    holder = source.name
    if function and not function.asks:
        trials = _try_function(source, function)
        columns = _keys(first for _, first, _ in trials)
        holder = f"{source.name}, after {function.name},"
        if name := _id_column(data, columns):
            ids = [[repr(row.get(name)) for row in trial] for trial in trials]
            if any(first != second for _, first, second in ids):
                raise P2PError(
                    f"{function.name} gives one row another {show(name)} each time, so a run "
                    "could not resume. Derive the id from the row, or leave it out."
                )
            if any(before != after for before, after, _ in ids):
                id_column, made = name, True
    if data.id_column is not None and id_column is None:
        hint = suggest(data.id_column, list(dict.fromkeys(stored + columns)))
        raise P2PError(f"{holder} has no id column {show(data.id_column)}. {hint}")
    if data.server is None:  # Its ids need no common type, so any later row may have one.
        id_column = id_column or "id"
    inputs = [] if function and function.asks else _input_columns(data, columns, holder)
    return Layout(id_column, data.id_column is None, made, inputs, columns)


def _first_rows(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    found, first_problem = 0, None
    for number, raw in source.read(Mark()):
        try:
            yield number, source.parse(raw)
        except BadValue as problem:
            first_problem = first_problem or f"{source.place(number)}: {problem}"
        else:
            if (found := found + 1) == _FIRST_ROWS:
                return
    if first_problem and not found:
        raise P2PError(
            f"{first_problem} No other row can be read either. The ending of a file's name tells "
            "its format."
        )
    if not found:
        raise P2PError(f"{source.name} holds no rows.")


def _try_function(source: Source, function: UserFunction) -> list[tuple[dict, dict, dict]]:
    """A few rows, each as stored and as two calls return it."""
    first_problem = None

    def trials() -> Iterator[tuple[dict, dict, dict]]:
        nonlocal first_problem
        for number, row in _first_rows(source):
            try:
                yield row, dict(function(deepcopy(row))), dict(function(deepcopy(row)))
            except BadValue as problem:
                first_problem = first_problem or f"{source.place(number)}: {problem}"

    if found := list(islice(trials(), _TRIAL_CALLS)):
        return found
    columns = show_all(_keys(row for _, row in _first_rows(source)))
    raise P2PError(f"{first_problem} It fails on every row tried. The rows have {columns}.")


def _keys(rows: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row if isinstance(key, str)))


def _usual(names: Iterable[str], columns: list[str]) -> list[str]:
    """A spreadsheet's header may well say ID or Prompt."""
    spelt = {name.casefold(): name for name in columns} | {name: name for name in columns}
    return [spelt[name] for name in names if name in spelt]


def _id_column(data: Data, columns: list[str]) -> str | None:
    if data.id_column is None:
        return next(iter(_usual(ID_COLUMNS, columns)), None)
    return data.id_column if data.id_column in columns else None


def _input_columns(data: Data, columns: list[str], holder: str) -> list[str]:
    if data.input_column is not None:
        if data.input_column not in columns:
            hint = suggest(data.input_column, columns)
            raise P2PError(f"{holder} has no input column {show(data.input_column)}. {hint}")
        return [data.input_column]
    usual = ("input", "prompt") if data.api == "embedding" else INPUT_COLUMNS
    found = _usual(usual, columns)
    # On its own, "body" is more likely the text of a letter than a request.
    if not found and not ("body" in columns and {"url", "custom_id"} & set(columns)):
        raise P2PError(
            f"{holder} has no {' or '.join(map(show, usual))} column "
            f"(found {show_all(columns) or 'none'}). "
            "Name the input column, with --input-column or input_column_name."
        )
    return found + [name for name in usual if name not in found]
