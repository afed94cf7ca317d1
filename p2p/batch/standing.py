"""Where a part stands with the input as it is now, which its progress file may not know yet."""

import msgspec

from p2p.batch import progress
from p2p.batch.job import Job
from p2p.batch.progress import Progress
from p2p.batch.worker.part import layout_of
from p2p.batch.worker.report import Report
from p2p.data.results import parts
from p2p.data.results.ledger import Ledger


def is_outdated(job: Job, ledger: Ledger) -> bool:
    """Whether the part has begun, and rows have changed or moved since it last counted."""
    if (written := _written(job)) is None or written.rows is None:
        return False
    if not (written.rows_digest or layout_of(job).ledger.exists()):
        return False  # Such a folder's input may not change.
    return written.rows_digest != ledger.digest


def progress_now(job: Job, ledger: Ledger) -> Progress | None:
    """None if no worker has started. It writes nothing, and reads results only if it must."""
    layout, written = layout_of(job), _written(job)
    if not (written and is_outdated(job, ledger)):
        return written
    report, share = Report(job, layout), ledger.share(job.part)
    for result in parts.read(job.output_dir, job.output_format, job.part, job.parts):
        if ledger.restate(result) and share.marks[result.index]:
            report.take(result)
    is_reopened = written.state == "done" and report.count < share.rows
    return msgspec.structs.replace(
        report.progress,
        state="stopped" if is_reopened else written.state,
        error=written.error,
        rows=share.rows,
        rows_digest=ledger.digest,
        rows_per_s=written.rows_per_s,
        completion_tokens_per_s=written.completion_tokens_per_s,
    )


def _written(job: Job) -> Progress | None:
    return progress.read(job.progress_file or layout_of(job).progress)
