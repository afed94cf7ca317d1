"""Puts our function in the place of a library's, however its callers have imported it."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

Function = Callable[..., Any]


def _redirect(*args: Any, _replacement: Function, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


def copy_of(function: Any) -> Function:
    """One that goes on doing what `function` does now."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def replace(function: Any, by: Function) -> None:
    """Changes the function itself, so no module's name for it has to be found."""
    function.__code__, function.__defaults__ = _redirect.__code__, None
    function.__kwdefaults__ = {"_replacement": by}
