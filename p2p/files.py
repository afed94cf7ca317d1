"""Files that others may read at any moment, and that must outlast a crash."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from p2p.errors import P2PError

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    version: int


def state_folder() -> Path:
    """Where this user's keys and fleets are kept."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "p2p-vllm"


@contextmanager
def replacing(path: Path, draft: Path | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A reader sees the old content or the new, and never a part.

    A kill leaves the draft behind. Name it if it is large, so that the next attempt reuses it.
    """
    draft = draft or path.with_name(f".{secrets.token_hex(8)}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode=mode) as file:
        file.write(content)


def replace(path: Path, content: bytes, mode: int = 0o666) -> None:
    """`write_whole`, with a failure as a message."""
    try:
        write_whole(path, content, mode)
    except OSError as error:
        raise P2PError(f"cannot write {path}: {error.strerror}.") from None


def link(path: Path, target: Path) -> None:
    """In place of whatever was there. Raises OSError."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.symlink_to(target)
    draft.replace(path)


def write_record(path: Path, record: msgspec.Struct, mode: int = 0o666) -> None:
    replace(path, msgspec.json.encode(record) + b"\n", mode)


def read_record(path: Path, kind: type[T], version: int) -> T | None:
    """JSON with a `version`, of which this release knows those up to the one given."""
    try:
        content = path.read_bytes()
        if msgspec.json.decode(content, type=_Versioned).version > version:
            raise P2PError(f"{path} was written by a newer p2p-vllm. Upgrade to read it.")
        return msgspec.json.decode(content, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise P2PError(f"cannot read {path}: {error}.") from None
