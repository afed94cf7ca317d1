"""The user's function, which turns a stored row into the row to send, or asks the model itself."""

import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from p2p.data.escaping import printable
from p2p.data.neighbours import Neighbours
from p2p.data.source import unreadable
from p2p.data.spec import Data
from p2p.data.values import BadValue, show, show_all, suggest
from p2p.errors import P2PError

_MODULE = "p2p_user_function"


class UserFunction:
    def __init__(self, file: Path, name: str, arguments: Mapping[str, Any]) -> None:
        self._file, self.name, self._arguments = file, name, arguments
        try:
            # The bytes that are run are the bytes that are fingerprinted, with no .pyc between.
            self.code = file.read_bytes()
        except OSError as error:
            raise unreadable(f"the user function's file {file}", error) from None
        self.neighbours = Neighbours(file, self.code).code
        self._function = self._find(self._run_file())
        self.asks = inspect.iscoroutinefunction(self._function)
        taken = ["a row", "`ask`"] if self.asks else ["a row"]
        try:
            inspect.signature(self._function).bind(*taken, **arguments)
        except TypeError as error:
            raise P2PError(
                f"{name}{inspect.signature(self._function)} in {file} cannot take "
                f"{', '.join(taken)} and the arguments given ({show_all(arguments) or 'none'}): "
                f"{error}."
            ) from None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        try:
            result = self._function(row, **self._arguments)
        except (Exception, SystemExit) as error:
            raise self.raised(error) from None
        if not isinstance(result, dict):
            raise BadValue(f"{self.name} must return the row as a dict, not {show(result)}.")
        return result

    def converse(self, row: dict[str, Any], ask: Callable[..., Any]) -> Awaitable[Any]:
        return self._function(row, ask, **self._arguments)

    def raised(self, error: BaseException) -> BadValue:
        return BadValue(f"{self.name} raised {self._describe(error)}.")

    def _run_file(self) -> ModuleType:
        module = sys.modules[_MODULE] = ModuleType(_MODULE)
        module.__file__ = str(self._file)
        try:
            exec(compile(self.code, self._file, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise P2PError(f"cannot load {self._file}: {self._describe(error)}.") from None
        return module

    def _find(self, module: ModuleType) -> Callable[..., Any]:
        function = getattr(module, self.name, None)
        if callable(function):
            return function
        own = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == _MODULE
        ]
        raise P2PError(f"{self._file} has no function {show(self.name)}. {suggest(self.name, own)}")

    def _describe(self, error: BaseException) -> str:
        names = Path(self._file.name), *self.neighbours
        own = {str(self._file.parent / name): name for name in names}
        where = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if name := own.get(frame.f_code.co_filename):
                where = f" ({name} line {line})"
        return printable(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}{where}")


def load_function(data: Data) -> UserFunction | None:
    if data.udf_name is None:
        return None
    if data.udf_file is None:
        raise P2PError(f"the user function {show(data.udf_name)} needs the file that defines it.")
    function = UserFunction(data.udf_file, data.udf_name, data.udf_arguments)
    if function.asks and data.server is None:
        raise P2PError(f"{function.name} is async, and so needs a server. Use `p2p batch run`.")
    return function
