"""Checks that a shard's files are those that its manifest describes."""

import hashlib
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from p2p.errors import P2PError
from p2p.files import write_whole
from p2p.shards.files import CHUNK_BYTES, parse_object, progress
from p2p.shards.headers import read_header
from p2p.shards.manifest import MANIFEST, WEIGHT_FILE, FileRecord, Manifest
from p2p.shards.side_files import FOR_READERS, find_side_files
from p2p.shards.store import Cache, Store

log = logging.getLogger(__name__)

REPAIR = "Copy or download it again, or run the same shard.py command again."

# People do change these on purpose, for a longer context or another template.
_EDITABLE = re.compile(r"(generation_|tokenizer_)?config\.json|.*\.(jinja|py)|chat_template\.json")


def hash_start(path: Path, size: int, advance: Callable[[int], object] = int) -> blake3:
    """The hash of a file's first `size` bytes, ready to take more."""
    digest = blake3()
    with path.open("rb", buffering=0) as file:
        while size and (chunk := file.read(min(size, CHUNK_BYTES))):
            digest.update(chunk)
            size -= len(chunk)
            advance(len(chunk))
    return digest


def check_listing(store: Store, manifest: Manifest) -> None:
    """What can be told without reading or downloading the files."""
    for name, record in manifest.files.items():
        if name not in store.sizes and _is_needed(store, manifest, name):
            raise P2PError(f"{store.where(name)} is missing. {REPAIR}")
        if WEIGHT_FILE.fullmatch(name) and store.sizes[name] != record.size:
            _check_tensors(store, manifest, name)  # may have more to say than the sizes do
            raise P2PError(
                f"{store.where(name)} has {store.sizes[name]} bytes "
                f"and should have {record.size}. {REPAIR}"
            )


def _is_needed(store: Store, manifest: Manifest, name: str) -> bool:
    """A manifest may list files that loading never reads, which a user is free to delete."""
    return bool(WEIGHT_FILE.fullmatch(name)) or (
        not FOR_READERS.fullmatch(name) and name in find_side_files(store, manifest.files)
    )


def _check_tensors(store: Store, manifest: Manifest, file: str) -> None:
    held = {tensor.name for tensor in read_header(store, file).tensors}
    listed = {name for name, home in manifest.tensors.items() if home == file}
    if listed - held:
        raise P2PError(f"{store.where(file)} lacks the tensor {min(listed - held)}. {REPAIR}")
    if held - listed:
        raise P2PError(
            f"{store.where(file)} has {min(held - listed)}, which {MANIFEST} does not list. "
            f"{REPAIR}"
        )


def is_unchanged(path: Path, record: FileRecord) -> bool:
    size = path.stat().st_size
    return size == record.size and hash_start(path, size).hexdigest() == record.blake3


def check_side_file(store: Store, name: str, record: FileRecord) -> None:
    path = store.folder / name
    if FOR_READERS.fullmatch(name) or is_unchanged(path, record):
        return
    if not _EDITABLE.fullmatch(name) or path.stat().st_size == 0:
        raise P2PError(f"{store.where(name)} is truncated or damaged. {REPAIR}")
    if name.endswith(".json"):
        parse_object(path.read_bytes(), store.where(name))
    log.warning("%s was changed after the shard was made; using it as it is", store.where(name))


def verify(store: Store, manifest: Manifest, cache: Cache) -> None:
    """Check a shard whose files are all here. Weights are hashed once, and again if touched."""
    check_listing(store, manifest)
    for name in find_side_files(store, manifest.files):
        check_side_file(store, name, manifest.files[name])
    unproven = {}
    for name in filter(WEIGHT_FILE.fullmatch, manifest.files):
        record = manifest.files[name]
        _check_tensors(store, manifest, name)
        if not (proof := _proof(store.folder / name, record, cache)).exists():
            unproven[name] = record, proof
    if not unproven:
        return
    with progress(f"checking {store.name}", sum(r.size for r, _ in unproven.values())) as bar:
        for name, (record, proof) in unproven.items():
            if (
                hash_start(store.folder / name, record.size, bar.update).hexdigest()
                != record.blake3
            ):
                raise P2PError(
                    f"{store.where(name)} is damaged: its hash is not the one in {MANIFEST}. "
                    f"Delete {(store.folder / name).resolve()}. {REPAIR}"
                )
            with suppress(OSError):  # a read-only cache costs time, not correctness
                write_whole(proof, b"")


def _proof(path: Path, record: FileRecord, cache: Cache) -> Path:
    """An empty file whose name says that `path`, as it is now, was found to have this hash."""
    status = path.stat()
    state = path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, record.blake3
    return cache.own / "verified-v1" / hashlib.sha256(repr(state).encode()).hexdigest()[:32]
