"""Submits the parts of a run that need a job."""

from dataclasses import dataclass

from p2p.batch import standing
from p2p.batch.runs import fixed, jobs, leaks, server_flags
from p2p.batch.runs.config import Config
from p2p.batch.runs.create import SAMPLE_FILE
from p2p.batch.runs.folder import Run
from p2p.batch.worker.part import Changes, layout_of
from p2p.batch.worker.work import settle
from p2p.data.results.ledger import Ledger
from p2p.data.rows import Rows
from p2p.deploy.cluster.slurm import SlurmError
from p2p.errors import P2PError


@dataclass(frozen=True)
class Submitted:
    jobs: dict[int, str]  # by part
    queued: int  # parts that had a job already
    done: int
    held_back: int  # by the limit
    # Rows that wait for an answer, of those that the input gained or that changed in it.
    new: int = 0
    changed: int = 0
    set_aside: int = 0  # answers, whose rows have changed or gone


def submit(run: Run, limit: int | None = None, retry_failed: bool = False) -> Submitted:
    config = run.config()
    leaks.refuse_secrets(config, run.config_file)
    with config.as_in_a_job():
        rows = fixed.unchanged_rows(run, config)
        server_flags.check_start(config)

    with run.alone():
        # The queue is read before the progress: a job that ends in between shows in one of them.
        try:
            queued = jobs.live(run)
        except SlurmError as error:
            raise P2PError(f"nothing was submitted, since the queue is unknown. {error}") from None
        taken = {each.part for each in queued}
        with config.as_in_a_job():
            changes = _take_in_changes(run, config, rows, taken)
        wanted = [p for p in run.parts if p not in taken and _has_work(run, p, retry_failed)]
        chosen = wanted[:limit]

        started: dict[int, str] = {}
        if chosen:
            loads = jobs.lane_loads(run, config, queued)
            jobs.write_script(run, config)
            run.make_folders()
        for part in chosen:
            lane = min(loads, key=loads.__getitem__)
            run.forget_setbacks(part)
            try:
                started[part] = jobs.start(run, part, lane, retry_failed)
            except SlurmError as error:
                raise P2PError(
                    f"submitted {len(started)} of {len(chosen)} parts; run this again for the "
                    f"rest. At part {part}, {error}"
                ) from None
            loads[lane] += 1
    done = len(run.parts) - len(taken) - len(wanted)
    return Submitted(started, len(taken), done, len(wanted) - len(chosen), *changes[:3])


def _take_in_changes(run: Run, config: Config, rows: Rows, taken: set[int]) -> Changes:
    """Here and not in jobs, so that no part waits for GPUs only to put its files in order."""
    ledger = Ledger(rows, layout_of(run.job(config, 0)))
    ledger.keep()
    if (sizes := ledger.sizes()) != run.record.rows:
        run.record.rows = sizes
        run.save(run.origin)
    outdated = [
        job
        for part in run.parts
        if part not in taken and standing.is_outdated(job := run.job(config, part), ledger)
    ]
    if run.record.num_samples:
        rows.save_sample(run.folder / SAMPLE_FILE)
    return Changes(*map(sum, zip(*(settle(job, ledger) for job in outdated), strict=True)))


def _has_work(run: Run, part: int, retry_failed: bool) -> bool:
    progress = run.progress(part)
    return not progress or progress.state != "done" or (retry_failed and progress.failed > 0)
