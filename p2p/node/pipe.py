"""Frames between a node and the processes beside it: its workers, and the scheduler."""

import asyncio
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

Parts = Iterable[bytes | memoryview]

# A frame's length, and when it reached the node. A machine's processes share that clock.
_HEAD = struct.Struct("<Id")
_BUFFER_BYTES = 8 * 2**20  # or as much as the kernel allows
_PARTS_AT_ONCE = 64


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return ends


class _Sending:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._unsent: deque[memoryview] = deque()

    def _queue(self, parts: Parts, arrived_at: float) -> None:
        views = [memoryview(part) for part in parts]
        self._unsent += [memoryview(_HEAD.pack(sum(map(len, views)), arrived_at)), *views]

    def _send_some(self) -> None:
        unsent = self._unsent
        try:
            sent = self._socket.sendmsg(islice(unsent, _PARTS_AT_ONCE))
        except BlockingIOError:
            return
        except OSError:  # Whoever reads will find that the other end has gone.
            return unsent.clear()
        while unsent and sent >= len(unsent[0]):
            sent -= len(unsent.popleft())
        if sent:
            unsent[0] = unsent[0][sent:]


class Pipe(_Sending):
    """A worker's or the scheduler's end. Its calls block, and any thread may send."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        self._lock = threading.Lock()

    def send(self, parts: Parts) -> None:
        with self._lock:
            self._queue(parts, 0.0)
            while self._unsent:
                self._send_some()

    def receive(self) -> tuple[memoryview, float]:
        """A frame, and when it reached the node. Raises EOFError once the node has gone."""
        with suppress(OSError):
            size, arrived_at = _HEAD.unpack(self._read(_HEAD.size))
            return self._read(size), arrived_at
        raise EOFError

    def has_frame(self) -> bool:
        """Or the node has gone: either way, `receive` will not wait for long."""
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        return bool(waiting.poll(0))

    def _read(self, size: int) -> memoryview:
        data = self._socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:  # A signal cuts it short.
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return memoryview(data)


class NodePipe(_Sending):
    """The node's end, on its event loop. It never blocks, whatever the other end is busy with."""

    def __init__(
        self, end: socket.socket, on_frame: Callable[[memoryview], None], on_end: Callable[[], None]
    ) -> None:
        super().__init__(end)
        self._on_frame, self._on_end = on_frame, on_end
        self._head = memoryview(bytearray(_HEAD.size))
        self._room, self._filled = self._head, 0
        self._loop = asyncio.get_running_loop()
        end.setblocking(False)
        self._loop.add_reader(end, self._read)

    def send(self, parts: Parts, arrived_at: float = 0.0) -> None:
        was_idle = not self._unsent
        self._queue(parts, arrived_at)
        if was_idle:
            self._send_some()
            if self._unsent:
                self._loop.add_writer(self._socket, self._write)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._unsent.clear()

    def _write(self) -> None:
        self._send_some()
        if not self._unsent:
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        while self._filled < len(self._room):
            try:
                got = self._socket.recv_into(self._room[self._filled :])
            except BlockingIOError:
                return
            except OSError:
                got = 0
            if not got:
                self.close()
                return self._on_end()
            self._filled += got
            if self._room is self._head and self._filled == _HEAD.size:
                self._room, self._filled = memoryview(bytearray(_HEAD.unpack(self._head)[0])), 0
        frame, self._room, self._filled = self._room, self._head, 0
        self._on_frame(frame)
