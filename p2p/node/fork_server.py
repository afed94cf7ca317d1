"""The process that a node's workers are forked from.

A node has threads and sockets that a worker must not inherit. This process has none, and may have
imported vLLM, so that a worker starts at once and shares that memory.
"""

import gc
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from p2p.errors import P2PError
from p2p.node.process import Child, set_title

WorkerMain = Callable[[int, socket.socket], None]  # takes its stage, and its end of a pipe

_MAX_MESSAGE_BYTES = 1024


class ForkServer:
    """Any process that has this object may `launch` the server. The node alone gives orders."""

    def __init__(self) -> None:
        self.orders, self._served = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._in_turn = ThreadPoolExecutor(1, "p2p-forks")

    def launch(self, preload: Callable[[], None], main: WorkerMain) -> Child:
        gc.freeze()  # A collection in a fork would copy every page that it looked at.
        with self._served:
            serve = partial(_serve, self._served, preload, main)
            return Child.fork("the fork server", serve, [self._served.fileno()])

    def start(self, stage: int, end: socket.socket) -> Future[str]:
        """Fork a stage's worker, which takes `end` with it."""
        return self._in_turn.submit(self._order, stage, end)

    def stop(self, stage: int) -> Future[str]:
        """Kill a stage's worker, if it still runs. Gives how it ended."""
        return self._in_turn.submit(self._order, stage)

    def _order(self, stage: int, *ends: socket.socket) -> str:
        try:
            with suppress(OSError):
                socket.send_fds(self.orders, [b"%d" % stage], [end.fileno() for end in ends])
                if answer := self.orders.recv(_MAX_MESSAGE_BYTES):
                    return answer.decode()
        finally:
            for end in ends:
                end.close()
        raise P2PError(f"rank {stage} has no worker: the process that starts them has ended.")


def _serve(orders: socket.socket, preload: Callable[[], None], main: WorkerMain) -> None:
    set_title("forks")
    preload()
    gc.freeze()
    workers: dict[int, Child] = {}
    with suppress(ConnectionError):  # The node has ended, perhaps with an answer unread.
        while (order := socket.recv_fds(orders, _MAX_MESSAGE_BYTES, 1))[0]:
            stage, files = int(order[0]), order[1]
            if files:
                with socket.socket(fileno=files[0]) as end:
                    end.set_inheritable(False)
                    work = partial(main, stage, end)
                    workers[stage] = Child.fork(f"rank {stage}'s worker", work, files)
            orders.send(b"started" if files else workers.pop(stage).stop().encode())
