"""A shard's record of where it came from and what it holds."""

import re
from typing import Annotated, TypeVar

import msgspec

from p2p.errors import P2PError
from p2p.shards.files import MIB, as_utf8, is_inside
from p2p.shards.store import Store

VERSION = 1
MANIFEST = "p2p_shard.json"
JOURNAL = "p2p_shard.unfinished.json"
WEIGHT_FILE = re.compile(r"stage-\d{5}-of-\d{5}\.safetensors")
MAX_MANIFEST_BYTES = 128 * MIB

_Natural = Annotated[int, msgspec.Meta(ge=0)]


class FileRecord(msgspec.Struct, frozen=True):
    size: _Natural
    blake3: str


class Journal(msgspec.Struct, kw_only=True):
    """A shard in the making: `files` has the part of each file that was written."""

    version: int
    source: str
    revision: str | None
    fingerprint: str
    digest: str | None = None
    dtype: str
    split: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]
    index: _Natural
    files: dict[str, FileRecord]


class Manifest(Journal, kw_only=True):
    """A finished shard. It is written last."""

    tensors: Annotated[dict[str, str], msgspec.Meta(min_length=1)]  # name -> file


class _Versioned(msgspec.Struct):
    version: int


Record = TypeVar("Record", bound=Journal)


def encode_record(record: Journal) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n"


def read_record(store: Store, file: str, kind: type[Record]) -> Record:
    def broken(reason: object) -> P2PError:
        return P2PError(
            f"{store.where(file)} is broken ({reason}). "
            "Copy the shard again, or delete it and run shard.py again."
        )

    data = as_utf8(store.read_whole(file, MAX_MANIFEST_BYTES))
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version != VERSION:
            raise P2PError(
                f"{store.where(file)} has format version {version}, and this p2p-vllm reads "
                f"version {VERSION}. Upgrade p2p-vllm, or cut the model again with this one."
            )
        record = msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise broken(error) from None
    if record.index >= len(record.split):
        raise broken(f"it is shard {record.index} of only {len(record.split)}")
    for name in record.files:
        if not is_inside(name):
            raise broken(f"{name[:200]!r} is not a file in its folder")
    if isinstance(record, Manifest):
        for name in set(record.tensors.values()):
            if name not in record.files or not WEIGHT_FILE.fullmatch(name):
                raise broken(f"it places tensors in {name[:200]!r}, which is none of its weights")
    return record


def find_manifest(store: Store) -> Manifest | None:
    """The manifest, if this is a shard. A shard that was left unfinished is refused."""
    if MANIFEST in store.sizes:
        return read_record(store, MANIFEST, Manifest)
    if JOURNAL in store.sizes or any(map(WEIGHT_FILE.fullmatch, store.sizes)):
        raise P2PError(
            f"{store.name} is an unfinished shard: {MANIFEST} is missing. Run the same shard.py "
            "command again, which goes on where it stopped, or copy the whole shard."
        )
    return None
