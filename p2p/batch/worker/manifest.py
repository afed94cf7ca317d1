"""What an output folder's results were made from, so that no other job adds to them."""

import os
from pathlib import Path

import msgspec

from p2p import files
from p2p.batch.job import Job
from p2p.batch.worker.layout import Layout
from p2p.data.rows import Rows
from p2p.errors import P2PError

VERSION = 1  # of all that a worker keeps in the folder
_WORKERS = "number of workers"
_ELSEWHERE = "choose another output folder"


class Manifest(msgspec.Struct):
    version: int
    digests: dict[str, str] = {}
    settings: dict[str, str] = {}


def of(job: Job, rows: Rows) -> Manifest:
    settings = {
        _WORKERS: str(job.parts),
        "model's revision": job.server.flag("revision") or "the default",
        "output format": job.output_format,
        "--replicate setting": f"on, with seed {job.data.sample_seed}" if job.replicate else "off",
    }
    return Manifest(VERSION, rows.fingerprint(), settings)


def read(layout: Layout) -> Manifest | None:
    return files.read_record(layout.manifest, Manifest, VERSION)


def check(layout: Layout, wanted: Manifest) -> bool:
    """Whether the folder has a manifest. It gets one before its first result."""
    if layout.format == "parquet":
        other = next(layout.folder.rglob("*.parquet"), None)
    else:
        other = next(filter(_has_content, (layout.results, layout.metadata)), None)
    found = read(layout)
    if found is None:
        if other:
            raise P2PError(f"{other} is not from this job. Move it, or {_ELSEWHERE}.")
        return False
    changes = [
        f"the {name}" for name, now in wanted.digests.items() if found.digests.get(name) != now
    ]
    changes += [
        f"the {name} (from {found.settings.get(name)} to {now})"
        for name, now in wanted.settings.items()
        if found.settings.get(name) != now
    ]
    if changes:
        workers = found.settings.get(_WORKERS)
        hint = f" (for some tasks of an array, add --num-workers {workers})"
        hint = "" if workers == wanted.settings[_WORKERS] else hint
        raise P2PError(
            f"{' and '.join(changes)} changed since the results in {layout.folder} were begun. "
            f"Undo that to resume{hint}, or {_ELSEWHERE}."
        )
    return True


def keep(layout: Layout, wanted: Manifest) -> None:
    if not check(layout, wanted):
        files.write_record(layout.manifest, wanted)


def refuse_overlap(layout: Layout, input_path: str) -> None:
    source = Path(input_path).expanduser()
    if not os.path.exists(source):  # noqa: PTH110 (a name on the Hub may be no valid path)
        return
    source, folder = source.resolve(), layout.folder.resolve()
    written = (folder,) if layout.format == "parquet" else (folder, layout.results, layout.metadata)
    if any(path.exists() and path.samefile(source) for path in written):
        problem = "is the input"
    elif folder.is_relative_to(source):
        problem = "is inside the input"
    elif layout.format == "parquet" and source.is_relative_to(folder):
        problem = "holds the input, and so would not read as one table"
    else:
        return
    raise P2PError(f"the output in {layout.folder} {problem}: {_ELSEWHERE}.")


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
