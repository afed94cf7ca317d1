"""Whether the cache has room for what must still be downloaded."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from p2p.cli.doctor.findings import Finding, failed, ok, warning
from p2p.shards.files import GIB, size_text
from p2p.shards.store import Cache

_SPARE_BYTES = GIB


def check_disk(cache_dir: Path | None, missing_bytes: int) -> Iterator[Finding]:
    folder = Cache.at(cache_dir).hub
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    free = shutil.disk_usage(nearest).free
    text = f"{size_text(free)} free for {folder}"
    if missing_bytes:
        text += f", {size_text(missing_bytes)} to download"
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        report = failed if missing_bytes else warning
        yield report("disk", f"cannot write to {folder}", "Set CACHE_DIR to a folder of yours.")
    elif free < missing_bytes + _SPARE_BYTES:
        report = failed if free < missing_bytes else warning
        yield report("disk", text, "Make room, or set CACHE_DIR to a folder on a larger disk.")
    else:
        yield ok("disk", text)
