"""Rank 0's end of the *front*: the child process in which vLLM's HTTP server runs.

Tokenizing and streaming would otherwise share Python's lock with the engine. The two talk over a
private socket pair, which no peer can reach.
"""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from p2p.errors import P2PError
from p2p.node.process import PYTHON, Child, ending
from p2p.serve.gate import Gate

_LAST_WORDS_S = 2


@dataclass(frozen=True)
class Start:
    """First message. Without a socket, the front only reads the flags."""

    flags: list[str]
    log_level: str | None
    socket_fd: int | None = None
    gate: Gate = field(default_factory=Gate)
    pool_file: Path | None = None  # its status


@dataclass(frozen=True)
class Connect:
    """What the front needs to reach the engine."""

    config: bytes
    model: str
    fingerprint: str | None
    input_address: str
    output_address: str
    max_queued: int
    tool_parser: str | None  # unless its flags name one
    adapters: dict[str, str]  # each one's folder


@dataclass(frozen=True)
class Stop:
    """Take no new connections. If `at_once`, end the open requests with an error too."""

    at_once: bool = False


class Front:
    def __init__(self, start: Start) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = Child.run(
                "the HTTP server",
                [*PYTHON, "p2p.engine.leader.front", str(theirs.fileno())],
                pass_fds=[fd for fd in (theirs.fileno(), start.socket_fd) if fd is not None],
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
            raise P2PError(ending(self._process.name, self._process.wait())) from None
        if isinstance(message, P2PError):
            raise message
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            if self.is_serving:
                self.send(Stop(at_once=True))
                self._process.wait(_LAST_WORDS_S)
