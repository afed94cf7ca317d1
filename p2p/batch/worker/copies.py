"""The copies of the input and of the sample that lie beside the results."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
from blake3 import blake3

from p2p import files
from p2p.batch.job import Job
from p2p.data.results import disk
from p2p.data.results.layout import Layout
from p2p.data.rows import Rows

LARGE_INPUT_BYTES = 64 * 2**20
_VERSION = 1


class _Note(msgspec.Struct):
    version: int = _VERSION
    content: str = ""  # the digest of the input that the copies are of
    copy: str = ""  # its name, unless that file is the user's own


def keep(job: Job, rows: Rows, layout: Layout) -> None:
    """Makes them, or makes them again once the input has changed."""
    if job.part:
        return
    note = files.read_record(layout.own("copies.json"), _Note, _VERSION) or _Note()
    sample, is_changed = (
        layout.beside_results("input_sampled.jsonl"),
        note.content != rows.content_digest,
    )
    source, name = Path(job.data.path).expanduser(), ""
    if job.data.num_samples and (is_changed or not sample.exists()) and sample not in rows.files:
        rows.save_sample(sample)
    if layout.format == "jsonl":
        if (
            note.copy
            and is_changed
            and _is_a_copy(old := layout.folder / note.copy, source, note.content)
        ):
            old.unlink()
        extension = "".join(source.suffixes[-2 if source.suffix in (".gz", ".zst") else -1 :])
        copy = layout.folder / f"input{extension}"
        if os.path.isfile(source) and not os.path.lexists(copy):  # noqa: PTH113
            _copy(source, copy, layout.own("draft"))
        name = copy.name if _is_a_copy(copy, source, rows.content_digest) else ""
    if is_changed or name != note.copy:
        files.write_record(layout.own("copies.json"), _Note(_VERSION, rows.content_digest, name))


def _is_a_copy(path: Path, source: Path, content: str) -> bool:
    """Whether nothing would be lost with it."""
    if path.is_symlink():
        return path.absolute() != source.absolute()
    is_small_file = path.is_file() and path.stat().st_size < LARGE_INPUT_BYTES
    if not is_small_file or path.resolve() == source.resolve():
        return False
    return blake3(path.read_bytes()).hexdigest() == content


def _copy(source: Path, copy: Path, draft: Path) -> None:
    if source.stat().st_size >= LARGE_INPUT_BYTES:
        with suppress(OSError):  # Some file systems have no links.
            copy.symlink_to(source.resolve())
        return
    with source.open("rb") as old, disk.replacing(copy, draft) as new:
        with suppress(OSError):  # A private input stays so.
            os.fchmod(new.fileno(), source.stat().st_mode & 0o666)
        shutil.copyfileobj(old, new)
