"""Lists and objects, as the cells of tables hold them."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

import msgspec

from p2p.data.json_files import parse_json
from p2p.data.values import BadValue, show

_MAX_LITERAL_CHARS = 1 << 20
# An item, and the space after it if another item follows with no comma.
_ITEM = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.]++|[\]}])(\s++(?=[-'"\w.\[{]))?"""
)
_NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError)


class Written(dict):
    """An object that a table holds as JSON text, so that its nulls are the writer's own."""


def as_written(value: Any) -> Any:
    if type(value) is list:
        return [as_written(each) for each in value]
    return Written(value) if type(value) is dict else value


def without_padding(value: Any) -> Any:
    if type(value) is dict:
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    return [without_padding(each) for each in value] if type(value) is list else value


def read_cell(name: str, text: str) -> Any:
    """Written as JSON, or as pandas and `datasets` print it."""
    try:
        return parse_json(text)
    except BadValue as problem:
        if len(text) <= _MAX_LITERAL_CHARS and text.lstrip().startswith(("[", "{")):
            with suppress(*_NOT_A_LITERAL), warnings.catch_warnings(action="ignore"):
                # This refuses the "..." that stands for the middle of a long array.
                return msgspec.to_builtins(ast.literal_eval(with_commas(text.strip())))
        raise BadValue(f"in {show(name)}, {problem}") from None


def with_commas(text: str) -> str:
    """NumPy prints an array with none, and Python would join ['a' 'b'] into one string."""
    return _ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[0], text)
