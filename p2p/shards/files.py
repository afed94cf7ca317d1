"""Careful reading and writing of the small files round a checkpoint."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from p2p.errors import P2PError

MIB = 2**20
GIB = 2**30
CHUNK_BYTES = MIB


def is_inside(name: str) -> bool:
    """Whether a file name from an index, a manifest or a server stays in its folder."""
    return (
        name.isprintable()
        and "\\" not in name
        and len(name.encode()) <= 240
        and all(part and not part.startswith(".") for part in name.split("/"))
    )


def as_utf8(data: bytes) -> bytes:
    """JSON as Windows editors save it (a byte order mark, UTF-16), as Transformers reads it."""
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" else data.decode(encoding).encode()
    except UnicodeError:
        return data


def parse_object(data: bytes, where: str) -> dict[str, Any]:
    """A JSON object, read as Transformers does: configs of Mamba models hold `Infinity`."""
    try:
        value = json.loads(data)
    except json.JSONDecodeError as error:
        raise P2PError(
            f"{where} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno}). "
            "Correct it, or copy it again."
        ) from None
    except UnicodeError:
        raise P2PError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError):
        raise P2PError(f"{where} is nested too deeply, or holds too long a number.") from None
    if not isinstance(value, dict):
        raise P2PError(f"{where} should hold one JSON object, not a {type(value).__name__}.")
    return value


@contextmanager
def disk_errors(doing: str | None = None) -> Iterator[None]:
    """Report a full disk, a missing permission and the like as a message."""
    try:
        yield
    except OSError as error:
        culprit = error.filename or doing
        place = f"{culprit}: " if culprit else ""
        raise P2PError(
            f"{place}{error.strerror or error}. Put that right and run the same command again."
        ) from error


def progress(action: str, total_bytes: int) -> tqdm:
    """A bar on a terminal. In a log it is redrawn rarely, and only for work that takes a while."""
    pace = {} if os.isatty(2) else {"delay": 5, "mininterval": 30, "maxinterval": 60}
    return tqdm(desc=action, total=total_bytes, unit="B", unit_scale=True, **pace)


def size_text(size: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
