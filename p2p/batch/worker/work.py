"""One worker: takes up where its part was left, and answers the rows that have no result."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass

from p2p.batch import origin
from p2p.batch.job import Job
from p2p.batch.progress import Progress, State
from p2p.batch.worker import attempt, tracking
from p2p.batch.worker.part import Changes, Part, layout_of
from p2p.batch.worker.report import Report, note_refusal
from p2p.batch.worker.server import Server
from p2p.batch.worker.stop import Stop, Stopped
from p2p.data.escaping import printable
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import Ledger, open_rows
from p2p.data.results.overlap import refuse_overlap
from p2p.data.rows import Rows
from p2p.errors import P2PError
from p2p.locks import Held, Lock

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    state: State  # done or stopped
    signal: int | None  # what stopped it
    progress: Progress


def work(job: Job, rows: Rows | None = None, stop: Stop | None = None) -> Outcome:
    """Raises P2PError if it crashes. Call it on the main thread, which alone gets signals.

    A caller that must not lose a signal before or after the work passes the `stop` that it is in.
    """
    layout = layout_of(job)
    with nullcontext(stop) if stop else Stop() as stop:
        try:
            with _explained(layout), ExitStack() as held:
                with stop.at_once():
                    server, ledger = _prepare(job, layout, rows)
                    lock = held.enter_context(Lock(layout.own("lock")))
                    ledger.keep()
                progress = _work_on(Part(job, ledger, lock), server, stop)
        except Stopped:
            progress = Report(job, layout).earlier
            progress.state = "stopped"
    return Outcome(progress.state, stop.signal if progress.state == "stopped" else None, progress)


def settle(job: Job, ledger: Ledger) -> Changes:
    """Brings a part's files and progress up to date with the input, and sends nothing."""
    with _explained(layout := layout_of(job)), Lock(layout.own("lock")) as lock:
        part = Part(job, ledger, lock)
        changes = part.recover()
        part.end(is_attempt=False)
    return changes


@contextmanager
def _explained(layout: Layout) -> Iterator[None]:
    try:
        yield
    except Held as error:
        raise P2PError(
            f"another worker{error.holder} has rank {layout.part} of {layout.folder}. "
            "Stop it, or give this one another --rank or output folder."
        ) from None
    except OSError as error:
        raise P2PError(f"cannot use {error.filename or layout.folder}: {error.strerror}.") from None


def _prepare(job: Job, layout: Layout, rows: Rows | None) -> tuple[Server, Ledger]:
    """Refuses what it can before any result is written or moved."""
    try:
        refuse_overlap(layout, job.data.path)
        tracking.require(job)
        server, rows = Server(job, layout.own("server")), rows or open_rows(job.data, layout)
        origin.check(job, rows, layout)
        ledger = Ledger(rows, layout, job.replicate)
        ledger.sizes()
    except P2PError as error:
        if job.progress_file:
            note_refusal(job.progress_file, printable(str(error)))
        raise
    return server, ledger


def _tell(part: Part, changes: Changes) -> None:
    """Before a server starts, which may take long enough to put the input right."""
    left, rows = part.rows_left, part.rows
    if changes.set_aside:
        log.warning(
            "%d answers are to rows that have changed or gone. They are kept in %s, and come back "
            "if their rows do.",
            *(changes.set_aside, part.layout.superseded),
        )
    if changes.brought_back:
        log.info("%d answers came back with their rows.", changes.brought_back)
    if left and (part.report.count or changes.new or changes.changed):
        among = f": {changes.new} new and {changes.changed} changed"
        among *= bool(changes.new or changes.changed)
        log.info("resuming: %d of %d rows are left%s.", left, part.report.progress.rows, among)
    if left and rows.problem_count:
        log.warning(
            "%d rows of the input cannot be sent, and get an error record.", rows.problem_count
        )
        for problem in rows.problems:
            log.warning("%s", printable(problem))


def _work_on(part: Part, server: Server, stop: Stop) -> Progress:
    tracker = tracking.Tracker(part)
    try:
        with suppress(Stopped):
            with stop.at_once():
                _tell(part, part.recover())
            if part.rows_left > 0:
                part.report.save(part.report.progress)
                with stop.at_once():
                    server.wait_for_port()
                with server:
                    with stop.at_once():
                        tracker.start()
                    with closing(part):  # before the server, which may be slow to end
                        attempt.run(part, server, stop, tracker)
                    if not part.rows_left:
                        server.finish()
        if part.rows_left and not stop.signal:
            raise P2PError(f"rank {part.job.part} in {part.layout.folder} has results of others.")
        part.end()
    except Held:  # The part's files are another worker's, the progress file among them.
        raise
    except Exception as error:
        with suppress(P2PError):
            part.end(printable(server.redacted(str(error) or repr(error))))
        raise
    finally:
        tracker.finish()
    return part.report.progress
