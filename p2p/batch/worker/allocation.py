"""What `p2p batch run` takes from the SLURM job that it runs in, if any."""

import logging
import os

from p2p.batch.progress import Progress
from p2p.deploy.cluster import slurm
from p2p.errors import P2PError

log = logging.getLogger(__name__)

MAX_IDLE_ATTEMPTS = 3


def place(rank: int | None, workers: int | None) -> tuple[int, int]:
    """This worker's rank and the number of workers, given the flags for them."""
    task = _number("SLURM_ARRAY_TASK_ID")
    if task is not None and rank is None:
        rank, workers = _in_array(task, workers)
    elif rank is None and (tasks := _number("SLURM_STEP_NUM_TASKS") or 1) > 1:
        rank, workers = _number("SLURM_PROCID"), workers or tasks
    elif task is not None and workers is None:
        workers = _number("SLURM_ARRAY_TASK_COUNT")
    if rank is None and (workers or 1) > 1:
        raise P2PError(f"which of the {workers} workers is this? Give --rank, from 0.")
    rank, workers = rank or 0, workers or 1
    if rank >= workers:
        raise P2PError(
            f"rank {rank} is not among {workers} workers, which count from 0. Check --rank and "
            "--num-workers, or start the array at 0."
        )
    return rank, workers


def _in_array(task: int, workers: int | None) -> tuple[int, int]:
    first, last, count = (_number(f"SLURM_ARRAY_TASK_{name}") for name in ("MIN", "MAX", "COUNT"))
    first, step = first or 0, _number("SLURM_ARRAY_TASK_STEP") or 1
    count = count or ((last or task) - first) // step + 1
    is_even = last is None or last == first + (count - 1) * step
    # Some tasks of an earlier array look like a whole one. The output folder then refuses them.
    if is_even and workers in (None, count):
        return (task - first) // step, count
    if workers is None:
        raise P2PError(
            f"this array's indices, from {first} to {last}, have gaps. Give --num-workers, and "
            "each index is a rank; or submit the whole array again."
        )
    return task, workers


def nodes() -> int:
    """The job's nodes, if this is its script. A task of srun has only its own."""
    if "SLURMD_NODENAME" not in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ:
        return 1
    return _number("SLURM_JOB_NUM_NODES") or 1


def requeue(progress: Progress) -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:
        return
    if progress.idle_attempts >= MAX_IDLE_ATTEMPTS:
        raise P2PError(
            f"{progress.idle_attempts} jobs in a row ended before a row did, so this one is not "
            "requeued. Submit it with a longer --time."
        )
    # An array's last task has the whole array's id as its own.
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    log.info("requeueing job %s.", job)
    slurm.requeue(job)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
