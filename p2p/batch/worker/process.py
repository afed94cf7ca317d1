"""A server's process, under a guard, with its output copied to a log."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from p2p.batch.worker import guard
from p2p.data.escaping import printable
from p2p.data.results.disk import cannot_write
from p2p.node.process import Child, ending

_ERROR_LINE = re.compile(r"\berror: |(Error|Exception):|\b(FATAL|CRITICAL)\b|not found")
_INVITATION = re.compile(r"\bp2p\d+-\d+-[a-z2-7]{32,}")  # A server command may print one.


class Process:
    def __init__(
        self,
        replica: str | None,
        command: Sequence[str],
        env: Mapping[str, str],
        log_file: Path | None,
        redacted: Callable[[str], str],
    ) -> None:
        """Starts it. One of several has a name, `replica`, which goes before each of its lines."""
        self._redacted, self._prefix = redacted, f"[{replica}] " if replica else ""
        self._last_line = self.last_error = ""
        self._is_ending = False
        log = _open_log(log_file)
        self._child = Child.run(
            replica or "the server",
            [sys.executable, "-P", guard.__file__, *command],
            detached=True,  # The guard ends it in good order, however this process dies.
            env={"PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._copy, args=(log,), daemon=True)
        self._reader.start()

    def ask_to_end(self) -> None:
        self._is_ending = True
        self._child.stdin.close()

    def wait(self) -> None:
        self._child.wait(guard.GRACE_S + 5)
        self._reader.join(1)

    def death(self) -> str | None:
        """How it ended, if it has."""
        if (code := self._child.wait(0)) is None:
            return None
        self._reader.join(1)
        how, said = ending(self._child.name, code), self.last_error or self._last_line
        return f"{how[:-1]}: {said}" if said and "killed" not in how else self.with_last_error(how)

    def with_last_error(self, problem: str) -> str:
        said = self.last_error
        return f"{problem} The server's last error: {said}" if said else problem

    def _copy(self, log: BinaryIO) -> None:
        with self._child.stdout as output, log:
            while data := output.readline(2**16):
                if self._is_ending and data == b"interrupted\n":
                    continue  # It was, by us, and a reader would think that the job was.
                line = _INVITATION.sub("[secret]", self._redacted(data.decode(errors="replace")))
                with suppress(OSError):  # A full disk must not block the server.
                    log.write(f"{self._prefix}{line}".encode())
                line = re.sub(r"\x1b\[[0-9;]*m", "", line).strip()
                # srun and the shell report only that a task has ended.
                if line and not line.startswith(("srun: ", "slurmstepd")):
                    self._last_line = printable(line[:600])
                    if _ERROR_LINE.search(self._last_line):
                        self.last_error = self._last_line.removeprefix("error: ")


def _open_log(path: Path | None) -> BinaryIO:
    if path is None:
        return os.fdopen(os.dup(2), "wb", buffering=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)
    except OSError as error:
        raise cannot_write(path, error) from None
