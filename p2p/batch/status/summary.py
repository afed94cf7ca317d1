"""How a batch is going, from its progress files and its workers.

It reads the input, and perhaps results, only if the input was touched since the parts counted.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

import msgspec

from p2p.batch.folders import Batch, Size, Worker
from p2p.batch.progress import Cause, Progress
from p2p.batch.runs.folder import Setbacks, check_part
from p2p.data.folders import files_under, matches
from p2p.deploy.cluster.slurm import SlurmError
from p2p.errors import P2PError

VERSION = 1

State = Literal[
    "done",
    "running",
    "starting",
    "queued",
    "ending",
    "stopped",
    "killed",
    "crashed",
    "not started",
    "unknown",
]


class Counts(msgspec.Struct, kw_only=True):
    rows: int
    succeeded: int
    failed: int
    cut_off: int
    prompt_tokens: int
    completion_tokens: int
    rows_per_s: float
    completion_tokens_per_s: float

    @property
    def finished(self) -> int:
        return self.succeeded + self.failed


class Part(Counts):
    part: int
    state: State
    job: str | None
    where: str | None  # its nodes, or why it waits
    setbacks: int
    error: str | None  # of the latest


class Status(Counts):
    version: int
    run: str
    states: dict[str, int]
    causes: dict[str, Cause]
    seconds_left: float | None  # with every replica at work, so without waits in the queue
    gpu_hours_left: float | None
    warnings: list[str]
    parts: list[Part]

    @property
    def has_jobs(self) -> bool:
        return any(part.job for part in self.parts)


def look(batch: Batch, only: Sequence[int] = ()) -> Status:
    for number in only:
        check_part(batch.parts, number)
    numbers, warnings = sorted(set(only)) or batch.parts, []
    try:
        queue = batch.workers()
    except SlurmError as error:
        queue = None
        warnings.append(f"the queue is unknown, so this shows only what parts last wrote. {error}")
    size = None
    recounted: dict[int, Progress | None] = {}
    sizes: Sequence[int | None] = [batch.rows(number) for number in batch.parts]
    try:
        size = batch.size()
        if None in sizes or _is_touched(batch):
            sizes, recounted = _recount(batch, numbers)
    except P2PError as error:
        warnings.append(str(error))

    parts, written = [], []
    for number in numbers:
        try:
            progress = recounted.get(number) or batch.progress(number)
            setbacks = batch.setbacks(number)
        except P2PError as error:
            progress, setbacks = None, Setbacks(count=1, cause=str(error))
        parts.append(_part(number, sizes[number] or 0, progress, setbacks, queue))
        written += [progress] if progress else []

    seconds_left, gpu_hours_left = _left(parts, written, size) if size else (None, None)
    return Status(
        **{name: sum(getattr(part, name) for part in parts) for name in Counts.__struct_fields__},
        version=VERSION,
        run=str(batch.folder),
        states=dict(Counter(part.state for part in parts)),
        causes=_causes(written),
        seconds_left=seconds_left,
        gpu_hours_left=gpu_hours_left,
        warnings=warnings,
        parts=parts,
    )


def _is_touched(batch: Batch) -> bool:
    """Whether the input may have changed since it was scanned, or since some part last counted."""
    if (source := batch.input()) is None:
        return False
    try:
        found = [source] if source.exists() else matches(source)[1]
        found += files_under(source) if source.is_dir() else []
        # A file that is removed shows only in its folder.
        found += {each.parent for each in found if each != source}
        counted = filter(Path.exists, [batch.scan_file, *map(batch.progress_file, batch.parts)])
        since = min((each.stat().st_mtime_ns for each in counted), default=0)
        return not found or any(each.stat().st_ctime_ns >= since for each in found)
    except OSError:
        return True


def _recount(batch: Batch, numbers: Sequence[int]) -> tuple[list[int], dict[int, Progress | None]]:
    from p2p.batch.standing import progress_now

    with batch.current() as (ledger, jobs):
        return ledger.sizes(), {number: progress_now(jobs[number], ledger) for number in numbers}


def _part(
    number: int,
    rows: int,
    progress: Progress | None,
    setbacks: Setbacks,
    queue: dict[int, Worker] | None,
) -> Part:
    live = queue.get(number) if queue else None
    state = _state(progress, setbacks, live, is_queue_known=queue is not None)
    progress = progress or Progress()
    is_at_work = state == "running"
    return Part(
        part=number,
        state=state,
        job=live.id if live else None,
        where=live.where if live else None,
        setbacks=setbacks.count,
        error=setbacks.cause,
        rows=rows,
        succeeded=progress.succeeded,
        failed=progress.failed,
        cut_off=progress.cut_off,
        prompt_tokens=progress.prompt_tokens,
        completion_tokens=progress.completion_tokens,
        rows_per_s=progress.rows_per_s * is_at_work,
        completion_tokens_per_s=progress.completion_tokens_per_s * is_at_work,
    )


def _state(
    progress: Progress | None, setbacks: Setbacks, live: Worker | None, is_queue_known: bool
) -> State:
    written = progress.state if progress else None
    if live and live.state == "running":
        return written if written in ("running", "done") else "starting"
    if live and live.state == "queued":
        return "queued"
    if written == "done":
        return "done"
    if live:
        return "ending"
    if not is_queue_known:
        return "unknown"
    if written in ("starting", "running"):
        return "killed"
    if setbacks.count:
        return "crashed"
    # A cancel can end the server first, which its worker takes for a crash.
    return "stopped" if written else "not started"


def _causes(written: list[Progress]) -> dict[str, Cause]:
    causes: dict[str, Cause] = {}
    for progress in written:
        for name, cause in progress.causes.items():
            causes.setdefault(name, Cause(0, cause.example)).rows += cause.rows
    return dict(sorted(causes.items(), key=lambda each: -each[1].rows))


def _left(
    parts: list[Part], written: list[Progress], size: Size
) -> tuple[float | None, float | None]:
    """Seconds and GPU-hours, at the present pace of a replica or else at its pace so far."""
    open_parts = [part for part in parts if part.state != "done"]
    if not open_parts:
        return 0, 0
    finished = sum(each.succeeded + each.failed for each in written)
    working_s = sum(each.working_s for each in written)
    if rates := [part.rows_per_s for part in parts if part.rows_per_s]:
        rate = fmean(rates)
    elif finished and working_s:
        rate = finished / working_s
    else:
        return None, None
    start_s = fmean([each.starting_s for each in written if each.starting_s] or [0])
    needs = [
        (part.rows - part.finished) / (part.rows_per_s or rate)
        + (0 if part.state == "running" else start_s)
        for part in open_parts
    ]
    seconds = max(sum(needs) / size.replicas, *needs)
    return seconds, sum(needs) * size.gpus / 3600 if size.gpus else None
