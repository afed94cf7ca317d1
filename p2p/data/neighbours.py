"""The modules beside a user's function that it imports."""

import ast
import sys
from collections.abc import Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from p2p.data.source import unreadable

_PACKAGE = "__init__.py"


class Neighbours(MetaPathFinder, Loader):
    """Imports them from the very bytes that are fingerprinted.

    They are found by the text of import statements, so that one inside a function counts too.
    """

    def __init__(self, file: Path, code: bytes) -> None:
        self.folder = file.parent
        self.code: dict[Path, bytes] = {}  # by the path from the folder
        self._files: dict[str, Path] = {}  # by the module's name; a bare folder has no code
        for earlier in [each for each in sys.meta_path if isinstance(each, Neighbours)]:
            sys.meta_path.remove(earlier)
            for name in earlier._files:
                sys.modules.pop(name, None)
        self._follow(code, ())
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (file := self._files.get(name)) is None:
            return None
        path = self.folder / file
        inside = [str(path.parent)] if file.name == _PACKAGE else None
        return spec_from_file_location(name, path, loader=self, submodule_search_locations=inside)

    def exec_module(self, module: ModuleType) -> None:
        file = self._files[module.__name__]
        code = compile(self.code.get(file, b""), self.folder / file, "exec", dont_inherit=True)
        exec(code, vars(module))

    def _follow(self, code: bytes, package: tuple[str, ...]) -> None:
        for parts in _imports(code, package):
            is_taken = parts[0] in sys.stdlib_module_names or parts[0] in sys.modules
            if not is_taken and self._file(parts):
                for length in range(1, len(parts) + 1):
                    self._add(parts[:length])

    def _add(self, parts: tuple[str, ...]) -> None:
        if (name := ".".join(parts)) in self._files:
            return
        file = self._file(parts)
        self._files[name] = file or Path(*parts, _PACKAGE)
        if file:
            try:
                self.code[file] = (self.folder / file).read_bytes()
            except OSError as error:
                raise unreadable(self.folder / file, error) from None
            self._follow(self.code[file], file.parent.parts)

    def _file(self, parts: tuple[str, ...]) -> Path | None:
        files = Path(*parts, _PACKAGE), Path(*parts).with_suffix(".py")
        return next((file for file in files if (self.folder / file).is_file()), None)


def _imports(code: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Every name that may be a module's."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError):  # Running it says so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(each.name.split(".")) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            base = (*above, *(node.module.split(".") if node.module else ()))
            yield from filter(None, [base, *((*base, each.name) for each in node.names)])
