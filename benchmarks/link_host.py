"""One host of `benchmarks.link`. Rank 0 takes a JSON order a line, and answers each in a line.

Frames go down the ring, and the last rank tells rank 0 when each arrived. All hosts read one clock.
"""

import json
import os
import queue
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from p2p.errors import P2PError
from p2p.transport.mesh import Mesh
from p2p.transport.options import LinkOptions

TIME = struct.Struct("d")
TCP_PORT = 5201
PATIENCE_S = 120


class Sender:
    def __init__(self, mesh: Mesh, inbox: queue.SimpleQueue[memoryview | None]) -> None:
        self._mesh, self._inbox = mesh, inbox
        self._tcp: socket.socket | None = None

    def lone(self, size: int, count: int) -> list[float]:
        """The delay of each frame, sent when the last has been answered."""
        return [self.flow(size, 1, 0)[0] for _ in range(count)]

    def flow(self, size: int, count: int, gap_s: float) -> list[float]:
        """The delay of each frame, sent at a steady pace."""
        frame, sent = bytes(size), []
        began = time.monotonic()
        for number in range(count):
            if (wait_s := began + number * gap_s - time.monotonic()) > 0:
                time.sleep(wait_s)
            sent.append(time.monotonic())
            self._mesh.send(1, frame)
        return [self._arrival() - at for at in sent]

    def bulk(self, size: int, most: int, seconds: float) -> float:
        return _rate(lambda frame: self._mesh.send(1, frame), self._arrival, size, most, seconds)

    def tcp(self, size: int, most: int, seconds: float, address: str) -> float:
        tcp = self._connection(size, address)

        def arrival() -> float:
            return TIME.unpack(tcp.recv(TIME.size, socket.MSG_WAITALL))[0]

        return _rate(tcp.sendall, arrival, size, most, seconds)

    def beside_tcp(self, size: int, most: int, seconds: float, address: str) -> list[float]:
        """The link's rate and a CUBIC connection's, at once."""
        tcp = self._connection(size, address)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        with ThreadPoolExecutor() as threads:
            theirs = threads.submit(self.tcp, size, most, seconds, address)
            return [self.bulk(size, most, seconds), theirs.result()]

    def status(self) -> dict[str, Any]:
        return asdict(self._mesh.status(1))

    def _connection(self, size: int, address: str) -> socket.socket:
        if self._tcp is None:
            self._tcp = socket.create_connection((address, TCP_PORT))
            self._tcp.sendall(TIME.pack(size))
        return self._tcp

    def _arrival(self) -> float:
        if (answer := self._inbox.get(timeout=PATIENCE_S)) is None:
            raise P2PError("the link was lost during the measurement.")
        return TIME.unpack(answer)[0]


def _rate(
    send: Callable[[bytes], None],
    arrival: Callable[[], float],
    size: int,
    most: int,
    seconds: float,
) -> float:
    """Bytes a second, from the first byte's sending to the last one's arrival.

    The frames under way grow to `most` as answers come, so that a poor link is soon done too.
    """
    frame, began = bytes(size), time.monotonic()
    sent = arrived = 0
    while sent > arrived or not sent:
        while time.monotonic() < began + seconds and sent - arrived < min(8 + arrived, most):
            send(frame)
            sent += 1
        last = arrival()
        arrived += 1
    return size * sent / (last - began)


def _take_tcp(server: socket.socket) -> None:
    tcp, _ = server.accept()
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    frame = bytearray(int(TIME.unpack(tcp.recv(TIME.size, socket.MSG_WAITALL))[0]))
    while tcp.recv_into(frame, 0, socket.MSG_WAITALL):
        tcp.sendall(TIME.pack(time.monotonic()))


def _spin() -> None:
    while True:
        pass


def _main(rank: int, stages: int, folder: str, busy: bool) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    if rank == 1:
        server = socket.create_server(("", TCP_PORT))
        threading.Thread(target=_take_tcp, args=(server,), daemon=True).start()
    inbox: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
    options = LinkOptions(rank, stages, rendezvous=Path(folder), join_timeout_s=60)
    with Mesh(options, lambda _, frame: inbox.put(frame), lambda *_: inbox.put(None)) as mesh:
        mesh.join()
        if busy:
            threading.Thread(target=_spin, daemon=True).start()
        if rank == 0:
            sender = Sender(mesh, inbox)
            for line in sys.stdin:
                name, *arguments = json.loads(line)
                print(json.dumps(getattr(sender, name)(*arguments)), flush=True)
            return
        while (frame := inbox.get()) is not None:
            mesh.send(
                options.next_rank, frame if rank < stages - 1 else TIME.pack(time.monotonic())
            )


if __name__ == "__main__":
    try:
        _main(*json.loads(sys.argv[1]))
    except P2PError as error:
        sys.exit(f"error: {error}")
