"""The further processes of a stage that has several devices."""

import multiprocessing
import os
import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from p2p.errors import P2PError
from p2p.node.process import Child


class Siblings:
    """They are the first worker's own children, so what passes between them is pickled."""

    first: Connection  # in a sibling, the way to the first worker

    def __init__(self, rank: int, size: int, main: Callable[["Siblings", int], None]) -> None:
        self.size = size
        # Where the workers find each other. With no name, it cannot be left behind.
        store = os.memfd_create("p2p-store")
        self.meeting = f"file:///proc/{os.getpid()}/fd/{store}"
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._loss: queue.SimpleQueue[P2PError] = queue.SimpleQueue()
        self._children: list[tuple[Child, Connection]] = []
        for index in range(1, size):
            ours, self.first = multiprocessing.Pipe()
            with self.first:
                name = f"rank {rank}'s tensor-parallel worker {index}"
                child = Child.fork(name, partial(main, self, index), [self.first.fileno()])
            self._children.append((child, ours))

    def watch(self, on_lost: Callable[[P2PError], None]) -> None:
        """`on_lost` runs on a thread of its own, as the first may be waiting in a collective."""

        def listen(child: Child, connection: Connection) -> None:
            try:
                while not isinstance(answer := connection.recv(), P2PError):
                    self._answers.put(answer)
            except (EOFError, OSError):
                answer = P2PError(child.stop())
            self._loss.put(answer)
            on_lost(answer)

        for each in self._children:
            threading.Thread(target=listen, args=each, name="p2p-sibling", daemon=True).start()

    def tell(self, *message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for _, connection in self._children:
            connection.send_bytes(data)

    def answers(self) -> list[Any]:
        """One from each, in any order."""
        return [self._answers.get() for _ in self._children]

    def loss(self, within_s: float) -> P2PError | None:
        with suppress(queue.Empty):
            return self._loss.get(timeout=within_s)
        return None
