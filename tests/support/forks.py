"""Starts Python commands in processes that have already imported vLLM (see fork_server.py)."""

import atexit
import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from p2p.cli.bench.network import enter

_START_S = 300


class Fork:
    """The part of `subprocess.Popen` that waits for a process and signals it."""

    def __init__(self, args, reports):
        self.args, self._reports = args, reports
        self.pid = reports.recv()
        self.returncode = None

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._reports.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = self._reports.recv()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """Starts with its first command. It and its forks end with this process, however that ends."""

    def __init__(self):
        self._starting = threading.Lock()
        self._process = None
        self._network = self._env = None

    def settle(self, env):
        """Fixes its network, and the variables that its imports see. Call it once isolated.

        The first command may come from an emulated host, whose processes end with it.
        """
        self._network, self._env = os.open("/proc/thread-self/ns/net", os.O_RDONLY), env

    def ensure_running(self):
        assert self._network is not None, "the fork server has not been settled"
        with self._starting:
            if self._process is not None:
                return
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs, enter(f"/proc/self/fd/{self._network}"):
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "tests.support.fork_server", str(theirs.fileno())],
                    env=self._env,
                    cwd=Path(__file__).parents[2],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            atexit.register(self._stop)

    def fork(self, words, env, cwd, out, err):
        """Run `python *words` in a session of its own, writing to the files `out` and `err`."""
        request = json.dumps({"words": words, "env": env, "cwd": str(cwd)}).encode()
        reports, theirs = multiprocessing.Pipe(duplex=False)
        with contextlib.suppress(ConnectionError, EOFError):
            with theirs:
                socket.send_fds(self._requests, [request], [f.fileno() for f in (out, err, theirs)])
            if reports.poll(_START_S):
                return Fork(words, reports)
        self._log.seek(0)
        raise RuntimeError(f"the fork server did not answer:\n{self._log.read().decode()}")

    def _stop(self):
        self._process.kill()
        self._process.wait()
