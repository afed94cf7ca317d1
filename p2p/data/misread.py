"""What requests made under scans of version 1 left out or got wrong.

An input that holds any of it has another fingerprint, so that those answers get no new ones.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from p2p.data import fields, sampling
from p2p.data.bodies import UsedColumns, value_columns
from p2p.data.cells import Written, as_written, read_cell, with_commas
from p2p.data.function import UserFunction
from p2p.data.layout import Layout
from p2p.data.messages import ROLES, holds_chat
from p2p.data.source import Mark, Source
from p2p.data.spec import Data
from p2p.data.values import BadValue, leaves, show

_TRIAL_CALLS = 10

# A server ignores these, and only a plain row's were translated for it.
_SPELLINGS = {*sampling.ALIASES, *fields.STRUCTURED, *sampling.GROUPS}
_SPELLINGS -= {"max_completion_tokens", "response_format", "extra_body"}
_DROPPED = {"sampling", *sampling.SERVER_ONLY, *sampling.UNSUPPORTED} - {"tools", "tool_choice"}


def in_values(values: Mapping[str, Any]) -> str | None:
    """Of the defaults, or of a batch line's body."""
    for key, value in values.items():
        if key == "extra_body" and isinstance(value, dict):
            if found := in_values(value):
                return found
        elif value is not None and _was_ignored(key):
            return f"the key {show(key)}"
    return None


@lru_cache(maxsize=1024)
def _was_ignored(key: str) -> bool:
    return key in _SPELLINGS or (key not in sampling.KEYS and bool(sampling.misspelt([key])))


def in_rows(
    data: Data, source: Source, layout: Layout, function: UserFunction | None
) -> str | None:
    """The first such thing, with its place."""
    records = source.read(Mark(), None if function else UsedColumns(data, layout))
    for number, raw in islice(records, _TRIAL_CALLS if function else None):
        with suppress(BadValue):
            row = function(source.parse(raw)) if function else source.parse(raw)
            is_named, padded = data.input_column is not None, source.pads_with_nulls(raw)
            if found := _in_row(row, layout, is_named, padded):
                return f"{found} of {source.place(number)}"
    return None


def _in_row(row: dict[str, Any], layout: Layout, is_named: bool, padded: bool) -> str | None:
    keys, misspelt = value_columns(tuple(row), is_named)
    is_batch_line = isinstance(row.get("body"), dict)
    for name in (*keys, *misspelt):
        was_dropped = is_batch_line or name in misspelt or keys[name] in _DROPPED
        if was_dropped and row[name] not in (None, sampling.NO_EFFECT.get(name)):
            return f"the key {show(name)}"
    for name in (*keys, *layout.input_columns, "body"):
        value = row.get(name)
        if isinstance(value, str):
            is_prompt = name in layout.input_columns and name != "body"
            if not (holds_chat(value) if is_prompt else value.startswith(("[", "{"))):
                continue
            if with_commas(value) != value or (value == "[]" and "stop" in name):
                return f"the list in {show(name)}"
            value = as_written(read_cell(name, value))
        if not isinstance(value, (dict, list)):
            continue
        if padded and any(_had_nulls(each) for _, each in leaves([value])):
            return f"a null in {show(name)}"
        if name == "body" and isinstance(value, dict):
            if found := in_values(value):
                return found
            value = value.get("messages")
        for message in value if type(value) is list else ():
            role = message.get("role") if isinstance(message, dict) else None
            if role not in ROLES and str(role).strip().lower() in ROLES:
                return f"the role {show(role)}"
    return None


def _had_nulls(value: Any) -> bool:
    return isinstance(value, Written) and any(key and each is None for key, each in leaves(value))
