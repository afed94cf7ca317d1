"""The parts of models that this machine has fetched for pools, under a limit on their size.

A part is named by its hash, so any cut and any pool that needs it finds it. A file gets that name
only when it is whole and checked.
"""

import os
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from p2p import files
from p2p.errors import P2PError
from p2p.shards.files import MIB, size_text
from p2p.shards.store import Cache

VERSION = 1
_KEPT_FREE_BYTES = 256 * MIB


class NoRoom(P2PError):
    pass


class _Note(msgspec.Struct):
    version: int
    model: str
    keys: list[str]


class Cached(NamedTuple):
    model: str
    paths: list[Path]
    size: int
    used_at: float


class PartCache:
    def __init__(self, cache: Cache, limit_bytes: float | None = None) -> None:
        """With no limit, it takes up to half of the room that its disk has for it."""
        self.folder = cache.own / f"parts-v{VERSION}"
        self._parts, self._limit_bytes = self.folder / "parts", limit_bytes
        self._promised: dict[str, int] = {}
        self._counting = threading.Lock()

    def path(self, key: str) -> Path:
        return self._parts / key

    def draft(self, key: str) -> Path:
        return self._parts / f"{key}.partial"

    def capacity(self) -> int:
        held = sum(status.st_size for status in self._files().values())
        disk = next(path for path in (self._parts, *self._parts.parents) if path.exists())
        room = max(0, held + shutil.disk_usage(disk).free - _KEPT_FREE_BYTES)
        return int(room / 2 if self._limit_bytes is None else min(room, self._limit_bytes))

    @contextmanager
    def room_for(self, key: str, size: int, keep: Collection[str]) -> Iterator[None]:
        """Deletes the parts that have gone unused longest, but none of those to `keep`."""
        with self._counting:
            self._parts.mkdir(mode=0o700, parents=True, exist_ok=True)
            promised = self._promised | {key: size}
            others = {
                p: s for p, s in self._files().items() if p.name.partition(".")[0] not in promised
            }
            capacity = self.capacity()
            over = sum(promised.values()) + sum(s.st_size for s in others.values()) - capacity
            spare = [path for path in others if path.name.partition(".")[0] not in keep]
            if over > sum(others[path].st_size for path in spare):
                raise NoRoom(
                    f"{self.folder} has room for only {size_text(capacity)} of weights. Free some "
                    "of its disk, raise --cache-size, or set CACHE_DIR to another."
                )
            for path in sorted(spare, key=lambda path: others[path].st_mtime):
                if over > 0:
                    path.unlink(missing_ok=True)
                    over -= others[path].st_size
            self._promised[key] = size
        try:
            yield
        finally:
            with self._counting:
                del self._promised[key]

    def note(self, catalog: str, model: str, keys: list[str]) -> None:
        """Say which model these parts are of, for `models`."""
        files.write_record(self.folder / "models" / f"{catalog}.json", _Note(VERSION, model, keys))

    def models(self) -> list[Cached]:
        held, names = self._files(), dict[str, str]()
        for path in self.folder.glob("models/*.json"):
            if note := files.read_record(path, _Note, VERSION):
                names |= dict.fromkeys(note.keys, note.model)
        by_model: dict[str, list[Path]] = {}
        for path in held:
            by_model.setdefault(names.get(path.name.partition(".")[0], "unknown"), []).append(path)
        return [
            Cached(
                model,
                paths,
                sum(held[p].st_size for p in paths),
                max(held[p].st_mtime for p in paths),
            )
            for model, paths in sorted(by_model.items())
        ]

    def _files(self) -> dict[Path, os.stat_result]:
        found = {}
        for path in self._parts.glob("[!.]*"):
            with suppress(FileNotFoundError):  # Another member on this machine has deleted it.
                found[path] = path.stat()
        return found
