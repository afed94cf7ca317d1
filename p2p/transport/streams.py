"""A byte stream each way over one connection, with more in flight than one QUIC stream allows.

iroh lets a stream have 1.25 MB in flight and a connection 10 MB, and Python can change neither.
So streams take turns in a fixed order, and the receiver reads only the one whose turn it is.
What comes early waits inside QUIC, whose flow control bounds it.
"""

import itertools
from collections import deque
from collections.abc import Callable

import iroh

from p2p.transport import calls
from p2p.transport.calls import Steps
from p2p.transport.jobs import Job

TURN_BYTES = 1024 * 1024
STREAMS = 12  # so that a stream's last turn is acknowledged before its next begins
WRITE_BYTES = 512 * 1024
READ_AHEAD_BYTES = 32 * 1024
LOWEST_PRIORITY = -(2**31)
_ZEROS = memoryview(bytes(64 * 1024))

OnEnd = Callable[[Exception | None], None]


class Outlet:
    """The sending end. One thread at a time may `write`."""

    def __init__(self, connection: iroh.Connection, on_end: OnEnd) -> None:
        self._queue: deque[memoryview] = deque()
        self.accepted_bytes = self.written_bytes = 0
        self.job = Job(self._send(connection), on_end)

    def write(self, parts: list[memoryview], at_once: bool) -> None:
        """`at_once` hands the bytes to iroh from this thread, which saves waking the loop."""
        self._queue.extend(parts)
        self.accepted_bytes += sum(map(len, parts))
        if at_once:
            self.job.advance()
        else:
            self.job.nudge()

    def _send(self, connection: iroh.Connection) -> Steps[None]:
        streams: list[iroh.SendStream] = []
        for turn in itertools.count():
            if turn < STREAMS:
                streams.append((yield from calls.open_stream(connection)))
            stream = streams[turn % STREAMS]
            # Streams of one priority would share the path, and the oldest bytes come no sooner.
            yield from calls.set_priority(stream, -(turn % -LOWEST_PRIORITY))
            while left := (turn + 1) * TURN_BYTES - self.written_bytes:
                if size := min(self.accepted_bytes - self.written_bytes, left, WRITE_BYTES):
                    self.written_bytes += size
                    yield from calls.write(stream, self._queue, size)
                else:
                    yield None


class Inlet:
    """The receiving end, for one job."""

    def __init__(self, connection: iroh.Connection) -> None:
        self._connection: iroh.Connection | None = connection
        self._streams: list[iroh.RecvStream] = []
        self._ahead = memoryview(b"")
        self.received_bytes = 0

    def read_into(self, room: memoryview) -> Steps[int]:
        """Wait for some bytes, and return how many they are: 0 at the end."""
        if self._ahead:
            return self._move(self._ahead, room)
        turn, used = divmod(self.received_bytes, TURN_BYTES)
        if len(self._streams) == turn < STREAMS and self._connection:
            self._streams.append((yield from calls.accept_stream(self._connection)))

        def use(data: memoryview) -> int:
            self.received_bytes += len(data)
            moved = self._move(data, room)
            self._ahead = memoryview(bytes(self._ahead))
            return moved

        limit = min(max(len(room), READ_AHEAD_BYTES), TURN_BYTES - used)
        return (yield from calls.read(self._streams[turn % STREAMS], limit, use))

    def close(self) -> None:
        self._connection, self._streams = None, []

    def _move(self, data: memoryview, room: memoryview) -> int:
        size = min(len(data), len(room))
        room[:size], self._ahead = data[:size], data[size:]
        return size


class Padding:
    """Zeros that frames overtake, on a stream of their own. The peer's are thrown away."""

    def __init__(self, stream: iroh.BiStream, on_end: OnEnd) -> None:
        self._owed_bytes = 0
        self._sending = Job(self._send(stream.send()), on_end)
        self.jobs = (self._sending, Job(self._discard(stream.recv()), on_end))

    def add(self, size: int) -> None:
        self._owed_bytes += size
        self._sending.nudge()

    def _send(self, stream: iroh.SendStream) -> Steps[None]:
        yield from calls.set_priority(stream, LOWEST_PRIORITY)
        while True:
            while size := min(self._owed_bytes, len(_ZEROS)):
                self._owed_bytes -= size
                yield from calls.write(stream, deque([_ZEROS]), size)
            yield None

    def _discard(self, stream: iroh.RecvStream) -> Steps[None]:
        while (yield from calls.read(stream, WRITE_BYTES, len)):
            yield 0.02
