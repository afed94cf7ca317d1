"""Keeps results out of the input, where a resume would read them as rows."""

import os
import re
from pathlib import Path

from p2p.data.results.layout import Layout
from p2p.errors import P2PError

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def would_read(source: str | Path, *paths: Path) -> bool:
    """Whether a file, a folder or a glob takes in one of `paths`, which need not exist yet."""
    pattern = _whole(source)
    is_there = os.path.exists(pattern)  # noqa: PTH110 (a name on the Hub may be no valid path)
    pieces = [pattern] if is_there else re.split(r"(\*\*/|\*\*|\*|\?|\[.+?\])", pattern)
    # Pieces alternate: text, and then a wildcard. A set in brackets is taken for any character.
    regex = "".join(
        _WILDCARDS.get(piece, "[^/]") if at % 2 else re.escape(piece)
        for at, piece in enumerate(pieces)
    )
    if not (is_there or pieces[1:]):
        return False
    return any(re.fullmatch(f"{regex}(/.*)?", os.path.realpath(path)) for path in paths)


def written_by(layout: Layout) -> tuple[Path, ...]:
    return (layout.table(0),) if layout.format == "parquet" else (layout.results, layout.metadata)


def refuse_overlap(layout: Layout, source: str) -> None:
    folder, named = layout.folder.resolve(), Path(_whole(source))
    there = [path for path in (folder, *written_by(layout)) if path.exists()]
    if os.path.exists(named) and any(map(named.samefile, there)):  # noqa: PTH110
        problem = "is the input"
    elif would_read(source, *written_by(layout)):
        problem = "is inside the input"
    elif layout.format == "parquet" and named.is_relative_to(folder):
        problem = "holds the input, and so would not read as one table"
    else:
        return
    raise P2PError(f"the output in {layout.folder} {problem}: choose another output folder.")


def _whole(source: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(source))  # noqa: PTH111 (Path may raise)
