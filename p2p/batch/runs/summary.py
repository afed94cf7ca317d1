"""How a run is going, from its progress files and SLURM's queue. It reads no result."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

import msgspec

from p2p.batch.progress import Cause, Progress
from p2p.batch.runs import jobs
from p2p.batch.runs.config import Config
from p2p.batch.runs.folder import Run, Setbacks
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


def look(run: Run, only: Sequence[int] = ()) -> Status:
    for number in only:
        run.check_part(number)
    warnings = []
    try:
        queue = {each.part: each for each in jobs.live(run)}
    except SlurmError as error:
        queue = None
        warnings.append(f"the queue is unknown, so this shows only what parts last wrote. {error}")
    try:
        config = run.config()
    except P2PError as error:
        config = None
        warnings.append(str(error))

    parts, written = [], []
    for number in sorted(set(only)) or run.parts:
        try:
            progress, setbacks = run.progress(number), run.setbacks(number)
        except P2PError as error:
            progress, setbacks = None, Setbacks(count=1, cause=str(error))
        parts.append(_part(run, number, progress, setbacks, queue))
        written += [progress] if progress else []

    seconds_left, gpu_hours_left = _left(parts, written, config) if config else (None, None)
    return Status(
        **{name: sum(getattr(part, name) for part in parts) for name in Counts.__struct_fields__},
        version=VERSION,
        run=str(run.folder),
        states=dict(Counter(part.state for part in parts)),
        causes=_causes(written),
        seconds_left=seconds_left,
        gpu_hours_left=gpu_hours_left,
        warnings=warnings,
        parts=parts,
    )


def _part(
    run: Run,
    number: int,
    progress: Progress | None,
    setbacks: Setbacks,
    queue: dict[int, jobs.Live] | None,
) -> Part:
    live = queue.get(number) if queue else None
    state = _state(progress, setbacks, live, is_queue_known=queue is not None)
    progress = progress or Progress()
    is_at_work = state == "running"
    return Part(
        part=number,
        state=state,
        job=live.job.id if live else None,
        where=live.job.reason if live else None,
        setbacks=setbacks.count,
        error=setbacks.cause,
        rows=run.record.rows[number],
        succeeded=progress.succeeded,
        failed=progress.failed,
        cut_off=progress.cut_off,
        prompt_tokens=progress.prompt_tokens,
        completion_tokens=progress.completion_tokens,
        rows_per_s=progress.rows_per_s * is_at_work,
        completion_tokens_per_s=progress.completion_tokens_per_s * is_at_work,
    )


def _state(
    progress: Progress | None, setbacks: Setbacks, live: jobs.Live | None, is_queue_known: bool
) -> State:
    written = progress.state if progress else None
    if live and live.job.state == "RUNNING":
        return written if written in ("running", "done") else "starting"
    if live and not live.is_ending:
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
    parts: list[Part], written: list[Progress], config: Config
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
    gpus = config.gpus_per_node * config.num_nodes_per_inference_server
    seconds = max(sum(needs) / config.num_inference_servers, *needs)
    return seconds, sum(needs) * gpus / 3600 if gpus else None
