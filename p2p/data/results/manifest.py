"""What an output folder's results were made from, so that no other job adds to them."""

import math
from collections.abc import Mapping
from pathlib import Path

import msgspec

from p2p import files
from p2p.data.results.layout import Layout
from p2p.data.results.origin import Origin, warn_unrecorded
from p2p.errors import P2PError
from p2p.locks import Lock

VERSION = 3  # Up to 2, results had no keys, and the whole input was among the facts.
_WORKERS = "number of workers"
_ELSEWHERE = "choose another output folder"


class _Manifest(msgspec.Struct, omit_defaults=True):
    version: int
    origin: Origin | None = None
    # Version 1 has these in its place.
    digests: dict[str, str] = {}
    settings: dict[str, str] = {}


def read(layout: Layout) -> Origin | None:
    if found := files.read_record(layout.manifest, _Manifest, VERSION):
        return found.origin or Origin(found.digests | found.settings)
    return None


def check(layout: Layout, now: Origin, in_version_1: Mapping[str, str], hint: str = "") -> Origin:
    """The record that the folder is to have. It gets one before its first result."""
    now = now.knowing({_WORKERS: str(layout.parts), "output format": layout.format})
    if layout.format == "parquet":
        other = next(layout.folder.rglob("*.parquet"), None)
    else:
        other = next(filter(_has_content, (layout.results, layout.metadata)), None)
    if (found := read(layout)) is None:
        if other:
            raise P2PError(f"{other} is not from this job. Move it, or {_ELSEWHERE}.")
        return now
    if (workers := found.facts.get(_WORKERS)) != str(layout.parts):
        hint = f"For some tasks of an array, add --num-workers {workers}."
    return found.resumed_by(now, layout.folder, f"{_ELSEWHERE}. {hint}", in_version_1)


def keep(layout: Layout, now: Origin, in_version_1: Mapping[str, str]) -> None:
    """Workers take turns, or two that start together could each record their own."""
    if check(layout, now, in_version_1) != read(layout):
        with Lock(layout.private / "job.lock", math.inf):
            if (found := read(layout)) and found.settings is None:
                warn_unrecorded(layout.folder)
            kept = check(layout, now, in_version_1)
            files.write_record(layout.manifest, _Manifest(VERSION, kept))


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
