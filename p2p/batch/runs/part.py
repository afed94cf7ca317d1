"""What a run's job does: works on its part, and then decides whether to go back in the queue."""

import os
import signal
from dataclasses import replace

from p2p.batch.runs import fixed, jobs
from p2p.batch.runs.folder import Run, Setbacks, part_name
from p2p.batch.worker.stop import Stop, Stopped
from p2p.batch.worker.work import work
from p2p.deploy.cluster import slurm
from p2p.errors import P2PError
from p2p.logs import log

_NO_HEADWAY = "the time limit came before any row was finished. Raise time_limit."


class _Refused(P2PError):
    """Another try would end in the same way."""


def run_part(run: Run, part: int, retry_failed: bool) -> None:
    run.check_part(part)
    if "SLURM_JOB_ID" not in os.environ:
        raise P2PError("this command is for a run's jobs. Use `p2p batch submit`.")
    with Stop() as stop:
        attempt = _Attempt(run, part, retry_failed)
        try:
            attempt.work(stop)
        except _Refused as error:
            attempt.note_setback(str(error))
            raise
        except Stopped:
            attempt.follow_up(is_warned=stop.signal == signal.SIGUSR1)
            raise KeyboardInterrupt(stop.signal) from None
        except Exception as error:
            cause = str(error) if isinstance(error, P2PError) else repr(error)
            attempt.follow_up(crash=cause.replace(": run the same command to go on", ""))
            raise


class _Attempt:
    def __init__(self, run: Run, part: int, retry_failed: bool) -> None:
        self._run, self._part, self._retry_failed = run, part, retry_failed
        self._id = os.environ["SLURM_JOB_ID"]
        self._max_restarts = 0
        self._before = self._finished()

    def work(self, stop: Stop) -> None:
        run, part = self._run, self._part
        nodes = os.environ["SLURM_JOB_NODELIST"]
        log.info("part %d of %s: job %s on %s", part, run.folder, self._id, nodes)
        try:
            config = run.config()
            self._max_restarts = config.max_restarts
            with config.as_in_a_job(is_one=True), stop.at_once():
                rows = fixed.unchanged_rows(run, config)
        except P2PError as error:
            raise _Refused(error) from None
        job = run.job(config, part)
        server = replace(
            job.server,
            # The config may have been edited while this job waited.
            nodes=int(os.environ["SLURM_JOB_NUM_NODES"]),
            log_file=run.server_logs / f"{part_name(part)}-{self._id}.log",
        )
        outcome = work(replace(job, server=server, retry_failed=self._retry_failed), rows, stop)
        if outcome.state != "done":
            raise Stopped
        run.forget_setbacks(part)
        log.info("done: %d rows succeeded, and %d failed", *self._finished())

    def follow_up(self, is_warned: bool = False, crash: str | None = None) -> None:
        try:
            # A cancel and a time limit both send SIGTERM, and both may end the server as a crash
            # would. Only SLURM knows which it was.
            state, reason = slurm.condition(self._id)
            is_running = state == "RUNNING"
            is_out_of_time = is_warned if is_running else reason == "TimeLimit"
            if is_running and crash:
                may_go_on = self.note_setback(crash)
            elif is_out_of_time:
                may_go_on = self._note_time_limit()
            else:
                return
            if may_go_on:
                self._queue_again(is_running)
            else:
                log.warning("giving this part up: max_restarts is %d", self._max_restarts)
        except slurm.SlurmError as error:
            self.note_setback(crash or f"it could not go back in the queue. {error}")
            log.warning("this part waits for the next `p2p batch submit`. %s", error)

    def note_setback(self, cause: str) -> bool:
        """Whether the part has a restart left."""
        count = self._run.setbacks(self._part).count + 1
        self._run.note_setbacks(self._part, Setbacks(count=count, cause=cause))
        return count <= self._max_restarts

    def _note_time_limit(self) -> bool:
        if self._finished() == self._before:
            return self.note_setback(_NO_HEADWAY)
        self._run.forget_setbacks(self._part)
        return True

    def _queue_again(self, is_running: bool) -> None:
        # Once this job has timed out, the next in its lane may start, and only a new job is sure
        # to wait for that one. Some clusters allow no requeue at all.
        if is_running:
            try:
                log.info("requeueing job %s", self._id)
                return slurm.requeue(self._id)
            except slurm.SlurmError as error:
                log.warning("%s", error)
        lane = os.environ["SLURM_JOB_NAME"]
        log.info("going on as job %s", jobs.start(self._run, self._part, lane, self._retry_failed))

    def _finished(self) -> tuple[int, int]:
        progress = self._run.progress(self._part)
        return (progress.succeeded, progress.failed) if progress else (0, 0)
