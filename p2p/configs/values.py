"""What a config's values mean: the setting decides if it can, and otherwise YAML 1.2 does."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

from pydantic import BeforeValidator, SecretStr

_BOOLEANS = {"true": True, "false": False}
# YAML 1.1's further booleans. They are words in YAML 1.2, and people type them as both.
_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_MAX_DIGITS = 1000  # Python refuses to convert very long numbers
_DIGITS = r"[0-9]+(_[0-9]+)*"
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)|0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)


class Unquoted(str):
    """A scalar as it was typed, before it is known to be text, a number or a boolean."""


def for_field(value: Any, annotation: Any) -> Any:
    """A field that takes text gets what was typed, as does a map, whose own type then decides."""
    return value if _takes_text(annotation) else resolved(value)


def _takes_text(annotation: Any) -> bool:
    is_text = any(annotation is kind for kind in (str, Path, SecretStr))
    return is_text or any(map(_takes_text, get_args(annotation)))


def resolved(value: Any) -> Any:
    """By YAML 1.2, except that digits after a leading zero are a code, such as 0123, and text."""
    if isinstance(value, dict):
        return {resolved(key): resolved(each) for key, each in value.items()}
    if isinstance(value, list):
        return [resolved(each) for each in value]
    if not isinstance(value, Unquoted):
        return value
    if _INTEGER.fullmatch(value) and len(value) < _MAX_DIGITS:
        return int(value, 0)
    if _FLOAT.fullmatch(value) and re.search("[.eE]", value):
        return float(value)
    if _NOT_FINITE.fullmatch(value):
        return float(value.replace(".", ""))
    return _BOOLEANS.get(value.lower(), str(value))


def switch(value: Any) -> Any:
    """The boolean that an unquoted word stands for. Any other value is returned as it is."""
    return (_BOOLEANS | _WORDS).get(value.lower(), value) if isinstance(value, Unquoted) else value


def arguments(text: Collection[str] = (), has_switches: bool = True) -> BeforeValidator:
    """For a map that is passed on. The names in `text` take text, or a list of it.

    Under any other name, yes and no are booleans. Without `has_switches`, they could be either.
    """

    def read(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {resolved(key): read(each, str(key)) for key, each in value.items()}
        is_text = name.lstrip("-").replace("-", "_") in text
        if isinstance(value, list):
            return [_item(each, is_text) for each in value]
        if not isinstance(value, Unquoted):
            return value
        if is_text:
            return str(value)
        if value.lower() in _WORDS and not has_switches:
            boolean = str(switch(value)).lower()
            raise ValueError(
                f'`{name}: {value}` could be text or a boolean. Write "{value}" or {boolean}'
            )
        return resolved(switch(value))

    def _item(value: Any, is_text: bool) -> Any:
        if not isinstance(value, Unquoted):
            return read(value)
        return str(value) if is_text else resolved(value)

    return BeforeValidator(read)


ENGINE_ARGUMENTS = arguments(
    text={
        *("revision", "code_revision", "tokenizer_revision", "tokenizer", "served_model_name"),
        *("speculate", "draft_model", "iroh_relay"),
    }
)
