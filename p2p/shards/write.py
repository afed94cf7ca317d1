"""Writes one shard by copying bytes. A run that was killed goes on where it stopped."""

import logging
import math
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import msgspec
from blake3 import blake3
from tqdm import tqdm

from p2p.errors import P2PError
from p2p.files import replace
from p2p.locks import Lock
from p2p.shards.checkpoint import Checkpoint
from p2p.shards.files import GIB, disk_errors, progress, size_text
from p2p.shards.headers import BITS, Tensor, encode_header
from p2p.shards.manifest import (
    JOURNAL,
    MANIFEST,
    VERSION,
    WEIGHT_FILE,
    FileRecord,
    Journal,
    Manifest,
    encode_record,
    read_record,
)
from p2p.shards.plan import Split, layers_of, split_text
from p2p.shards.store import Store, open_folder
from p2p.shards.verify import check_side_file, hash_start, is_unchanged

log = logging.getLogger(__name__)

# Uploads and downloads of a shard resume file by file, and several files move at once.
FILE_BYTES = GIB
FILES_AT_ONCE = 4
JOURNAL_EVERY_S = 0.5


@dataclass(frozen=True)
class WeightFile:
    name: str
    header: bytes
    tensors: list[Tensor]

    @cached_property
    def size(self) -> int:
        return len(self.header) + sum(tensor.size for tensor in self.tensors)

    def stream(self, store: Store, skip: int, stop: int | None = None) -> Iterator[bytes]:
        """The file's bytes after the first `skip`. Neighbouring tensors make one request."""
        stop, at = self.size if stop is None else stop, len(self.header)
        yield self.header[skip:stop]
        runs: list[tuple[str, int, int]] = []
        for tensor in self.tensors:
            joins = runs and (runs[-1][0], runs[-1][2]) == (tensor.file, tensor.start)
            start = runs.pop()[1] if joins else tensor.start
            runs.append((tensor.file, start, tensor.start + tensor.size))
        for file, start, end in runs:
            low, high = max(skip - at, 0), min(stop - at, end - start)
            if low < high:
                yield from store.stream(file, start + low, high - low)
            at += end - start

    def starts(self, path: Path) -> bool:
        """Whether `path` is laid out as this file."""
        if not path.is_file():
            return False
        with path.open("rb") as earlier:
            return earlier.read(len(self.header)) == self.header


def in_portions(tensors: Iterable[Tensor], max_bytes: int) -> list[list[Tensor]]:
    portions: list[list[Tensor]] = []
    room = -1
    for tensor in tensors:
        if tensor.size > room:
            portions.append([])
            room = max_bytes
        portions[-1].append(tensor)
        room -= tensor.size
    return portions


def weight_files(checkpoint: Checkpoint, layers: range) -> list[WeightFile]:
    # Wider types go first, so that every tensor starts at a multiple of its element's size.
    ordered = sorted(
        checkpoint.layout.of_stage(layers), key=lambda t: (t.file, -BITS[t.dtype], t.start, t.size)
    )
    groups = [
        group
        for _, tensors in groupby(ordered, key=lambda tensor: tensor.file)
        for group in in_portions(tensors, FILE_BYTES)
    ]
    return [
        WeightFile(
            f"stage-{number:05}-of-{len(groups):05}.safetensors",
            encode_header(group, checkpoint.metadata[group[0].file]),
            group,
        )
        for number, group in enumerate(groups, 1)
    ]


def earlier_work(checkpoint: Checkpoint, split: Split, index: int, folder: Path) -> Journal | None:
    """What an earlier run left in `folder`. A folder that holds anything else is refused."""
    if not folder.exists():
        return None
    store = open_folder(folder)
    record: Journal
    if MANIFEST in store.sizes:
        record = read_record(store, MANIFEST, Manifest)
    elif JOURNAL in store.sizes:
        record = read_record(store, JOURNAL, Journal)
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise P2PError(
            f"{folder} holds files that shard.py did not write, or has lost its {MANIFEST}. "
            "Delete it, or choose another --local-dir."
        )
    else:
        return None
    revisions = {record.revision, checkpoint.store.revision} - {None}
    digests = {record.digest, checkpoint.digest} - {None}
    if record.fingerprint != checkpoint.fingerprint or len(revisions) > 1 or len(digests) > 1:
        raise _other_weights(folder, record)
    if (record.split, record.index) != (split, index):
        raise P2PError(
            f"{folder} holds shard {record.index} of the split {split_text(record.split)}, not "
            f"shard {index} of {split_text(split)}. Delete it, or choose another --local-dir."
        )
    return record


def _other_weights(folder: Path, record: Journal) -> P2PError:
    at = f" at {record.revision}" if record.revision else ""
    return P2PError(
        f"{folder} holds a shard of other weights ({record.source}{at}). "
        "Delete it, or choose another --local-dir."
    )


def _check_same_bytes(
    store: Store, files: list[WeightFile], folder: Path, earlier: Journal
) -> None:
    """A commit never changes, but a folder's weights may, between the fingerprint's samples."""
    if store.revision and store.revision == earlier.revision:
        return
    for file in files:
        if (note := earlier.files.get(file.name)) and file.starts(folder / file.name):
            digest, left = blake3(), note.size
            for chunk in file.stream(store, 0):
                digest.update(chunk[:left])
                if (left := left - len(chunk)) <= 0:
                    break
            if digest.hexdigest() != note.blake3:
                raise _other_weights(folder, earlier)


def check_space(checkpoint: Checkpoint, split: Split, folders: dict[int, Path]) -> None:
    """Refuse if these shards, which go side by side, will not fit on their disk."""
    needed = 0
    for index, folder in folders.items():
        needed += sum(t.size for t in checkpoint.layout.of_stage(layers_of(split, index)))
        needed += sum(checkpoint.store.sizes[name] for name in checkpoint.side_files)
        needed -= sum(path.stat().st_size for path in folder.glob("[!.]*") if path.is_file())
    disk = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(disk).free):
        raise P2PError(
            f"{folder.parent} needs {size_text(needed)} more, and its disk has {size_text(free)} "
            "free. Make room, or choose another place (--local-dir for shards, CACHE_DIR for "
            "downloads)."
        )


def write_shard(checkpoint: Checkpoint, split: Split, index: int, folder: Path) -> Manifest:
    """Make, finish or repair shard `index` in `folder`."""
    store = checkpoint.store
    files = weight_files(checkpoint, layers_of(split, index))
    store.fetch(checkpoint.side_files)
    waiting = f"waiting for another process that is writing {folder}"
    with disk_errors(f"writing {folder}"), Lock(folder / ".lock", math.inf, waiting) as lock:
        if earlier := earlier_work(checkpoint, split, index, folder):
            _check_same_bytes(store, files, folder, earlier)
        journal = Journal(
            version=VERSION,
            source=store.public_name,
            revision=store.revision,
            fingerprint=checkpoint.fingerprint,
            digest=checkpoint.digest,
            dtype=checkpoint.dtype,
            split=split,
            index=index,
            files=dict(earlier.files) if earlier else {},
        )
        # A finished shard keeps its manifest while it is checked: stages may be reading it.
        replace(folder / JOURNAL, encode_record(journal))
        with progress(f"shard {index} of {len(split)}", sum(file.size for file in files)) as bar:
            _Copier(store, folder, journal, bar, lock).copy_all(files)
        records = {file.name: journal.files[file.name] for file in files}
        for name in checkpoint.side_files:
            records[name] = _copy_side_file(checkpoint, name, folder, journal.files.get(name))
        for name in journal.files.keys() - records.keys():
            _remove_leftover(folder / name, journal.files[name])

        lock.check()
        journal.files = records
        tensors = {tensor.name: file.name for file in files for tensor in file.tensors}
        manifest = Manifest(**msgspec.structs.asdict(journal), tensors=tensors)
        replace(folder / MANIFEST, encode_record(manifest))
        for path in [folder / JOURNAL, *folder.glob(".*.tmp")]:
            path.unlink()
    return manifest


def _copy_side_file(
    checkpoint: Checkpoint, name: str, folder: Path, earlier: FileRecord | None
) -> FileRecord:
    data = checkpoint.read_side_file(name)
    record = FileRecord(len(data), blake3(data).hexdigest())
    if record == earlier and (folder / name).is_file():
        try:
            check_side_file(open_folder(folder), name, record)
        except P2PError:
            log.warning("%s was damaged; writing it again", folder / name)
        else:
            return record  # with any edit that the user made
    replace(folder / name, data)
    return record


def _remove_leftover(path: Path, record: FileRecord) -> None:
    """A file that an earlier run wrote and that is no part of this shard. An edited one stays."""
    if path.is_file() and (WEIGHT_FILE.fullmatch(path.name) or is_unchanged(path, record)):
        path.unlink()
        log.info("removed %s, which the shard does not need", path)


class _Copier:
    """Copies weight files side by side, and notes in the journal how far each has come.

    A note has the hash of the bytes so far, and a later run keeps only what still matches it.
    So nothing need be synced to disk, and even a power cut cannot pass off bad bytes as good.
    """

    def __init__(self, store: Store, folder: Path, journal: Journal, bar: tqdm, owner: Lock):
        self.store, self.folder, self.journal, self.bar = store, folder, journal, bar
        self.owner = owner
        self.lock = threading.Lock()
        self.stopping = threading.Event()

    def copy_all(self, files: list[WeightFile]) -> None:
        pool = ThreadPoolExecutor(FILES_AT_ONCE)
        try:
            pending = {pool.submit(self._copy, file) for file in files}
            while pending:
                done, pending = wait(pending, JOURNAL_EVERY_S, FIRST_EXCEPTION)
                for copy in done:
                    copy.result()
                self._save()
        finally:
            self.stopping.set()
            pool.shutdown(cancel_futures=True)
            with suppress(P2PError):  # on a full disk, the copy's own error says more
                self._save()

    def _save(self) -> None:
        self.owner.check()
        with self.lock:
            data = encode_record(self.journal)
        replace(self.folder / JOURNAL, data)

    def _copy(self, file: WeightFile) -> None:
        path = self.folder / file.name
        done, digest = self._intact_start(file)
        if done == file.size and path.stat().st_size == done:
            return
        (self.folder / MANIFEST).unlink(missing_ok=True)
        with disk_errors(f"writing {path}"), path.open("r+b" if done else "wb") as target:
            target.truncate(done)
            target.seek(done)
            for chunk in file.stream(self.store, done):
                if self.stopping.is_set():
                    return
                self.owner.check()
                target.write(chunk)
                target.flush()
                digest.update(chunk)
                done += len(chunk)
                with self.lock:
                    self.journal.files[file.name] = FileRecord(done, digest.hexdigest())
                    self.bar.update(len(chunk))

    def _intact_start(self, file: WeightFile) -> tuple[int, blake3]:
        """How many bytes of an earlier run's file can stay, and their hash."""
        path, note = self.folder / file.name, self.journal.files.get(file.name)
        if note and file.starts(path) and len(file.header) <= note.size <= file.size:
            digest = hash_start(path, note.size)
            if digest.hexdigest() == note.blake3:
                with self.lock:
                    self.bar.update(note.size)
                return note.size, digest
        return 0, blake3()
