"""Small files that others may read at any moment, and that must outlast a crash."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from p2p.errors import P2PError


def replace(path: Path, content: bytes, mode: int = 0o666) -> None:
    """A reader sees the old content or the new, and never a part."""
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise P2PError(f"cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
