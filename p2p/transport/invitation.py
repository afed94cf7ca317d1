"""An invitation to a pool: who leads it, where, and the secret that gets its holder in."""

import base64
import hashlib
import re
from pathlib import Path

import msgspec

from p2p.shards.files import as_utf8
from p2p.transport.options import QUOTES, LinkError

VERSION = 1
SECRET_BYTES = 16
_MAX_FILE_BYTES = 2**16
_HEAD = re.compile(r"p2p(\d{1,3})-(\d{1,5})-")  # the version, and the length of what follows
_CHECK_BYTES = 4


class Invitation(msgspec.Struct, array_like=True):
    key: bytes  # the leader's public one
    secret: bytes
    addresses: tuple[str, ...]
    relay: str | None  # at which the leader is
    relay_mode: str  # as IROH_RELAY gives it

    def __repr__(self) -> str:
        return f"Invitation({self.key.hex()[:10]})"

    @property
    def text(self) -> str:
        """Letters, digits and hyphens, which no shell or chat program changes."""
        data = msgspec.msgpack.encode(self)
        letters = base64.b32encode(data + _check(data)).decode().rstrip("=").lower()
        return f"p2p{VERSION}-{len(letters)}-{letters}"


def parse(typed: str) -> Invitation:
    """No error quotes it."""
    text = "".join(typed.split()).strip(QUOTES).lower().removeprefix("p2pjoin")
    if not (head := _HEAD.match(text)):
        raise LinkError(
            f"that is not an invitation, which begins with p2p{VERSION}-. The leader prints one, "
            "and so does `p2p pool invite` there."
        )
    if int(head[1]) != VERSION:
        raise LinkError("that invitation is from a newer p2p-vllm. Install the leader's version.")
    letters, length = text[head.end() :], int(head[2])
    if len(letters) < length:
        raise LinkError(
            f"the invitation is cut short: its last {length - len(letters)} characters are "
            "missing. Copy all of it again."
        )
    try:
        data = base64.b32decode(letters.upper() + "=" * (-len(letters) % 8))
        body = data[:-_CHECK_BYTES]
        found = msgspec.msgpack.decode(body, type=Invitation)
        if found.text == text and len(found.key) == 32:
            return found
    except (ValueError, msgspec.DecodeError):
        pass
    raise LinkError("the invitation is mistyped: its checksum is wrong. Copy it again.")


def read(path: Path) -> Invitation:
    try:
        with path.open("rb") as file:
            return parse(as_utf8(file.read(_MAX_FILE_BYTES)).decode(errors="replace"))
    except OSError as error:
        raise LinkError(f"cannot read the invitation in {path}: {error.strerror}.") from None
    except LinkError as error:
        raise LinkError(f"{path}: {error}") from None


def _check(data: bytes) -> bytes:
    return hashlib.blake2s(data, digest_size=_CHECK_BYTES).digest()
