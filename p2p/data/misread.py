"""What requests made under scans of version 1 left out or got wrong.

An input that holds any of it has another fingerprint, so that those answers get no new ones.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from p2p.data import fields, sampling
from p2p.data.bodies import value_columns
from p2p.data.cells import Written, as_written, read_cell, with_commas
from p2p.data.layout import Layout
from p2p.data.messages import ROLES, holds_chat
from p2p.data.values import BadValue, leaves, show

# A server ignores these, and only a plain row's were translated for it.
_SPELLINGS = {*sampling.ALIASES, *fields.STRUCTURED, *sampling.GROUPS}
_SPELLINGS -= {"max_completion_tokens", "response_format", "extra_body"}
_DROPPED = {"sampling", *sampling.SERVER_ONLY, *sampling.UNSUPPORTED} - {"tools", "tool_choice"}


def in_values(values: Mapping[str, Any]) -> str | None:
    """Of the defaults, or of a batch line's body."""
    extra = values.get("extra_body")
    for key, value in ({**values, **extra} if isinstance(extra, dict) else values).items():
        is_unknown = key not in fields.TYPES and key not in sampling.ALIASES
        if value is not None and (key in _SPELLINGS or (is_unknown and _is_misspelt(key))):
            return f"the key {show(key)}"
    return None


def _is_misspelt(key: str) -> bool:
    return key != "extra_body" and sampling.misspelt([key]) is not None


def in_row(row: dict[str, Any], layout: Layout, is_named: bool, padded: bool) -> str | None:
    keys, misspelt = value_columns(tuple(row), is_named)
    body = row.get("body")
    for name in (*keys, *misspelt):
        was_dropped = name in misspelt or keys[name] in _DROPPED or isinstance(body, dict)
        if was_dropped and row[name] not in (None, sampling.NO_EFFECT.get(name)):
            return f"the key {show(name)}"
    for name in (*keys, *layout.input_columns, "body"):
        if (value := row.get(name)) is None:
            continue
        if isinstance(value, str):
            is_input = name in layout.input_columns and name != "body"
            if not (holds_chat(value) if is_input else value.startswith(("[", "{"))):
                continue
            with suppress(BadValue):
                text, value = value, Written(cell=read_cell(name, value))
                if with_commas(text) != text or (text == "[]" and "stop" in name):
                    return f"the list in {show(name)}"
                if name == "body":
                    value = as_written(value["cell"])
        if name == "body" and isinstance(value, dict) and (found := in_values(value)):
            return found
        if found := _in_nested(value, padded):
            return f"{found} in {show(name)}"
    return None


def _in_nested(value: Any, padded: bool) -> str | None:
    for key, leaf in leaves([value]) if isinstance(value, dict | list) else ():
        if key == "role" and leaf not in ROLES and str(leaf).strip().lower() in ROLES:
            return f"the role {show(leaf)}"
        is_text = padded and isinstance(leaf, Written)
        if is_text and any(key is not None and each is None for key, each in leaves(leaf)):
            return "a null"
    return None
