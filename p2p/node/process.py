"""The one supervisor: starts a child process, ends it, and says how it ended."""

import fcntl
import math
import os
import signal
import stat
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, Self

# -P: a folder called p2p in the working folder must not stand in for the package.
PYTHON = (sys.executable, "-P", "-m")
_LOOK_S = 0.005
_KILL_S = 10  # a process whose GPU has hung may never go


class Child:
    """It has a session of its own, so Ctrl-C reaches it only as its parent's word.

    Unless it is detached, the kernel kills it, and all of its group, when this process ends.
    """

    stdin: Any
    stdout: Any

    def __init__(self, name: str, pid: int, lifeline: tuple[int, int] | None, group: bool) -> None:
        self.name, self.pid = name, pid
        self._target = -pid if group else pid
        self._code: int | None = None
        self._waiting = threading.Lock()
        self._lifeline = lifeline and lifeline[1]
        if lifeline:
            kill_on_close(lifeline[0], self._target)
            os.close(lifeline[0])

    @classmethod
    def run(cls, name: str, command: Sequence[str], detached: bool = False, **options: Any) -> Self:
        """`options` are Popen's. By default it reads nothing, and prints to standard error."""
        lifeline = None if detached else os.pipe()
        options = {"stdin": subprocess.DEVNULL, "stdout": 2} | options
        options["pass_fds"] = [*options.get("pass_fds", ()), *(lifeline or ())[:1]]
        started = subprocess.Popen(command, start_new_session=True, **options)
        started.returncode = 0  # so that Popen never waits for it
        child = cls(name, started.pid, lifeline, group=True)
        child.stdin, child.stdout = started.stdin, started.stdout
        return child

    @classmethod
    def fork(
        cls, name: str, main: Callable[[], object], keep: Collection[int], terminal: bool = False
    ) -> Self:
        """`main` shares this process's memory as it is now, and of its files those in `keep`.

        With `terminal` it stays in this session, and can ask the user something.
        """
        lifeline = os.pipe()
        if (pid := os.fork()) == 0:
            _be_a_fork(main, {*keep, lifeline[0]}, terminal)
        return cls(name, pid, lifeline, group=not terminal)

    def wait(self, timeout_s: float = math.inf) -> int | None:
        """Its exit code, or None if it still runs."""
        deadline = time.monotonic() + timeout_s
        while True:
            with self._waiting:
                if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                    self._code = os.waitstatus_to_exitcode(ended[1])
                    if self._lifeline:
                        os.close(self._lifeline)
            if self._code is not None or time.monotonic() >= deadline:
                return self._code
            time.sleep(_LOOK_S)

    def signal(self, number: int) -> None:
        with self._waiting:
            if self._code is None:
                try:
                    os.kill(self._target, number)
                except ProcessLookupError:  # a fork that has yet to make its group
                    os.kill(self.pid, number)

    def stop(self, grace_s: float = 0) -> str:
        """Kill it, unless it ends by itself within `grace_s`. Returns how it ended."""
        if not grace_s or self.wait(grace_s) is None:
            self.signal(signal.SIGKILL)
        return ending(self.name, self.wait(_KILL_S))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def ending(name: str, code: int | None) -> str:
    if code in (None, -signal.SIGKILL, 128 + signal.SIGKILL):
        return f"{name} was killed, perhaps for lack of memory."
    return f"{name} ended with exit code {code}."


def kill_on_close(pipe: int, target: int) -> None:
    """Have the kernel kill a process that holds this pipe, once its writing end is closed.

    A parent's death signal would come when the thread that started it ends.
    """
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, target)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def set_title(title: str) -> None:
    """What `top` and `ps -e` show. A fork has the command line of its parent."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"p2p-{title}")


def ignore_stop_signals() -> None:
    """SLURM signals every process of a job, and only the first decides when to stop."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _be_a_fork(main: Callable[[], object], keep: Collection[int], terminal: bool) -> NoReturn:
    try:
        ignore_stop_signals()
        if not terminal:
            os.setsid()
        os.dup2(2, 1)
        _let_go_of_files(keep)
        main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _let_go_of_files(keep: Collection[int]) -> None:
    """The parent's locks, ports and pipes must close with it. Their numbers stay taken."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for path in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            number = int(path.name)
            if number > 2 and number not in keep and not stat.S_ISCHR(os.fstat(number).st_mode):
                os.dup2(nothing, number, inheritable=False)
    os.close(nothing)
