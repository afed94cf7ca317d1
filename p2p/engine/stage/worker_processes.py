"""The processes of a stage's further workers: starting them, hearing from them, ending them."""

import fcntl
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from p2p.errors import P2PError

# A fresh interpreter, since neither CUDA nor this process's threads would survive a fork.
COMMAND = (sys.executable, "-P", "-m", "p2p.engine.stage.worker_main")
_EXIT_WAIT_S = 3


def kill_on_close(pipe: int, pid: int) -> None:
    """Have the kernel kill a process that holds this pipe, once its writing end is closed.

    A parent's death signal would miss an exec, and a thread could wait forever for the GIL.
    """
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def end_this_process(error: P2PError) -> None:
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1)


class WorkerProcesses:
    """They are this process's own children, so what passes between them is pickled.

    A worker that answers with a P2PError, or ends unasked, is lost, and the others end with it.
    `on_lost` hears of that on a thread of its own, since the stage may be waiting for that worker
    in a collective.
    """

    def __init__(self, rank: int, on_lost: Callable[[P2PError], None]) -> None:
        self._rank, self._on_lost = rank, on_lost
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._lifelines: list[int] = []
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_over = False
        self._loss: P2PError | None = None
        self._has_loss = threading.Event()

    def add(self, first_message: bytes) -> None:
        ours, theirs = multiprocessing.Pipe()
        held, lifeline = os.pipe()
        # In a session of its own, Ctrl-C reaches it only as the end of its stage.
        process = subprocess.Popen(
            [*COMMAND, str(theirs.fileno())],
            stdin=held,
            stdout=sys.stderr.fileno(),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        kill_on_close(held, process.pid)
        os.close(held)
        theirs.close()
        self._processes.append(process)
        self._connections.append(ours)
        self._lifelines.append(lifeline)
        watched = len(self._processes), process, ours
        threading.Thread(target=self._watch, args=watched, name="p2p-worker", daemon=True).start()
        ours.send_bytes(first_message)

    def tell(self, *message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for connection in self._connections:
            connection.send_bytes(data)

    def answers(self) -> list[Any]:
        """One from each worker, in any order."""
        answers = []
        for _ in self._processes:
            if isinstance(answer := self._answers.get(), P2PError):
                raise answer
            answers.append(answer)
        return answers

    def loss(self, within_s: float) -> P2PError | None:
        self._has_loss.wait(within_s)
        return self._loss

    def expect_end(self) -> None:
        with self._lock:
            self._is_over = True

    def wait(self) -> None:
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_WAIT_S)

    def kill(self) -> None:
        with self._lock:
            self._is_over = True
            while self._lifelines:
                os.close(self._lifelines.pop())

    def _watch(self, number: int, process: subprocess.Popen[bytes], connection: Connection) -> None:
        try:
            while not isinstance(answer := connection.recv(), P2PError):
                self._answers.put(answer)
        except (EOFError, OSError):
            answer = self._ended(number, process.wait())
        with self._lock:
            is_first, self._is_over = not self._is_over, True
        self._answers.put(answer)
        if is_first:
            self._loss = answer
            self._has_loss.set()
            self.kill()
            self._on_lost(answer)
        process.wait()

    def _ended(self, number: int, code: int) -> P2PError:
        who = f"rank {self._rank}'s tensor-parallel worker {number}"
        if code == -signal.SIGKILL:
            return P2PError(
                f"{who} was killed. If the machine ran out of memory, lower --max-model-len or "
                "--max-num-seqs."
            )
        return P2PError(f"{who} ended with exit code {code}.")
