"""One worker: takes up where its part was left, and answers the rows that have no result."""

from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass

from p2p.batch import origin
from p2p.batch.job import Job
from p2p.batch.progress import Progress, State
from p2p.batch.worker import attempt, tracking
from p2p.batch.worker.part import Part
from p2p.batch.worker.report import Report, note_refusal
from p2p.batch.worker.server import Server
from p2p.batch.worker.stop import Stop, Stopped
from p2p.data.escaping import printable
from p2p.data.results.layout import Layout
from p2p.data.results.overlap import refuse_overlap
from p2p.data.rows import Rows
from p2p.errors import P2PError
from p2p.locks import Held, Lock


@dataclass(frozen=True)
class Outcome:
    state: State  # done or stopped
    signal: int | None  # what stopped it
    progress: Progress


def work(job: Job, rows: Rows | None = None, stop: Stop | None = None) -> Outcome:
    """Raises P2PError if it crashes. Call it on the main thread, which alone gets signals.

    A caller that must not lose a signal before or after the work passes the `stop` that it is in.
    """
    layout = Layout(job.output_dir, job.output_format, job.part, job.parts)
    with nullcontext(stop) if stop else Stop() as stop:
        try:
            with ExitStack() as held:
                with stop.at_once():
                    server, rows = _prepare(job, layout, rows)
                    lock = held.enter_context(Lock(layout.own("lock")))
                progress = _work_on(Part(job, layout, rows, lock), server, stop)
        except Held as error:
            raise P2PError(
                f"another worker{error.holder} has rank {job.part} of {layout.folder}. "
                "Stop it, or give this one another --rank or output folder."
            ) from None
        except Stopped:
            progress = Report(job, layout).earlier
            progress.state = "stopped"
        except OSError as error:
            place = error.filename or layout.folder
            raise P2PError(f"cannot use {place}: {error.strerror}.") from None
    return Outcome(progress.state, stop.signal if progress.state == "stopped" else None, progress)


def _prepare(job: Job, layout: Layout, rows: Rows | None) -> tuple[Server, Rows]:
    """Refuses what it can before anything is written to the output folder."""
    try:
        refuse_overlap(layout, job.data.path)
        tracking.require(job)
        server, rows = Server(job, layout.own("server")), rows or Rows(job.data)
        origin.check(job, rows, layout)
    except P2PError as error:
        if job.progress_file:
            note_refusal(job.progress_file, printable(str(error)))
        raise
    return server, rows


def _work_on(part: Part, server: Server, stop: Stop) -> Progress:
    tracker = tracking.Tracker(part)
    try:
        with suppress(Stopped):
            with stop.at_once():
                part.recover()
            if part.rows_left > 0:
                part.report.save(part.report.progress)
                with stop.at_once():
                    server.wait_for_port()
                with server:
                    with stop.at_once():
                        tracker.start()
                    with closing(part):  # before the server, which may be slow to end
                        attempt.run(part, server, stop, tracker)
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
