"""Rank 0's end of the *front*: the child process in which vLLM's HTTP server runs.

Tokenizing and streaming would otherwise share Python's lock with the engine. The two talk over a
private socket pair, which no peer can reach.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Self

from p2p.errors import P2PError
from p2p.serve.gate import Gate

_LAST_WORDS_S = 2


@dataclass(frozen=True)
class Start:
    """First message. Without a socket, the front only reads the flags."""

    flags: list[str]
    log_level: str | None
    parent: int
    socket_fd: int | None = None
    gate: Gate = field(default_factory=Gate)


@dataclass(frozen=True)
class Connect:
    """What the front needs to reach the engine."""

    config: bytes
    model: str
    fingerprint: str | None
    input_address: str
    output_address: str
    most_queued: int


@dataclass(frozen=True)
class Stop:
    """Take no new connections. If `at_once`, end the open requests with an error too."""

    at_once: bool = False


class Front:
    def __init__(self, start: Start) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "p2p.engine.leader.front", str(theirs.fileno())],
                pass_fds=[fd for fd in (theirs.fileno(), start.socket_fd) if fd is not None],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr.fileno(),
                start_new_session=True,
            )
        self._pipe = Connection(ours.detach())
        self._sending = threading.Lock()
        self._options: dict[str, Any] | None = None
        self.is_serving = False
        self.send(start)

    def engine_options(self) -> dict[str, Any]:
        """What the flags say about the engine. Waits for the front to import vLLM."""
        if self._options is None:
            self._options = self.receive()
        return self._options

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # `receive` says that it is gone
            self._pipe.send(message)

    def receive(self) -> Any:
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise P2PError(
                f"the HTTP server ended with exit code {self._process.wait()}."
            ) from None
        if isinstance(message, P2PError):
            raise message
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.is_serving:
                self.send(Stop(at_once=True))
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_LAST_WORDS_S)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
