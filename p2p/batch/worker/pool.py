"""The pool that a worker's own server leads."""

import logging
import os
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

from p2p import files
from p2p.batch.job import Job
from p2p.errors import P2PError
from p2p.node.pool.home import Home
from p2p.serve import proof
from p2p.settings import Settings

log = logging.getLogger(__name__)

_LOOK_S = 0.25
_OUTPUT, _LOG = 1, 2


class Pool:
    """The server writes the invitation to a file, so that its output, a log, never has it."""

    def __init__(self, job: Job, settings: Settings, folder: Path) -> None:
        # The same command leads the same pool again, so its members come back after a kill.
        name = f"batch-{proof.identity(folder.resolve())[:12]}"
        if "pool" in settings.model_fields_set:
            name = settings.pool + f"-{job.part}" * (job.parts > 1)
        self._home, self._done_file = Home(name), folder / "done"
        self._invite_file = self._home.folder / "invitation"
        if given := settings.invite_file:
            self._invite_file = given.parent / (f"rank_{job.part}_" * (job.parts > 1) + given.name)
        self._may_print, self._is_over = given is None, threading.Event()
        self.is_waiting = False  # for members, or for their layers to load

    @property
    def flags(self) -> list[str]:
        return [
            f"--pool={self._home.name}",
            f"--invite-file={self._invite_file}",
            f"--done-file={self._done_file}",
        ]

    def wait_until_free(self, deadline: float) -> None:
        while True:
            try:
                with self._home.leading():
                    return
            except P2PError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(_LOOK_S)

    def open(self) -> None:
        self._done_file.unlink(missing_ok=True)
        threading.Thread(target=self._watch, name="p2p-pool", daemon=True).start()

    def finish(self) -> None:
        """The members end with the server. Otherwise they wait for the job to go on."""
        files.replace(self._done_file, b"")

    def close(self) -> None:
        self._is_over.set()

    def _watch(self) -> None:
        is_announced = False
        while not self._is_over.wait(_LOOK_S):
            with suppress(P2PError):
                # A leader that writes no status has yet to start, or is stuck.
                status = self._home.status()
                self.is_waiting = status is not None and status.state != "ready"
                if status and not is_announced:
                    self._announce(self._home.led().invitation)
                    is_announced = True

    def _announce(self, invitation: str) -> None:
        flag = f"--pool {self._home.name}"
        log.info("`p2p pool status %s` shows the members.", flag)
        with suppress(OSError):
            if self._may_print and _is_output_private():
                log.info(
                    "on another machine, run `p2p join` with this invitation. Keep it private."
                )
                os.write(_OUTPUT, f"{invitation}\n".encode())
                return
        log.info("`p2p pool invite %s` prints the invitation, for `p2p join`.", flag)


def _is_output_private() -> bool:
    """A terminal, or a pipe to a program that does not get the log too. srun's pipes end in one."""
    if os.isatty(_OUTPUT):
        return True
    is_own_pipe = stat.S_ISFIFO(os.fstat(_OUTPUT).st_mode) and not os.path.sameopenfile(
        _OUTPUT, _LOG
    )
    return is_own_pipe and "SLURM_JOB_ID" not in os.environ
