"""Measures a ring's links. Rank 0 gives each rank a turn, so that no two share a bottleneck."""

import queue
import statistics
import time
from collections import deque
from typing import Annotated, Self, TypeVar

import msgspec

from p2p.errors import P2PError
from p2p.transport.mesh import CLOSED_CLEANLY, Mesh
from p2p.transport.options import MAX_WORLD_SIZE, LinkOptions

PINGS = 5
# QUIC takes some round trips to reach its rate.
FLOOD_S, FLOOD_TRIPS, MAX_FLOOD_S = 1.0, 30, 8.0
MIN_CHUNK_BYTES, MAX_CHUNK_BYTES, CHUNKS_IN_FLIGHT = 1024, 2**20, 40
ANSWER_S = 30
TURN_S = 120

_PING, _PONG, _MESSAGE = b"?", b"!", b"m"

Text = Annotated[str, msgspec.Meta(max_length=40)]
Number = Annotated[int, msgspec.Meta(ge=0, le=MAX_WORLD_SIZE)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class Machine(msgspec.Struct, frozen=True):
    p2p_version: Text
    vllm_version: Text
    failures: Number


class Measured(msgspec.Struct, frozen=True):
    target: Number
    direct: bool
    rtt_s: Amount
    bytes_per_s: Amount | None  # only where activations would flow


class Turn(msgspec.Struct, tag="turn"):
    pass


class Entry(msgspec.Struct, tag="entry"):
    machine: Machine
    links: Annotated[list[Measured], msgspec.Meta(max_length=MAX_WORLD_SIZE)]


class Entries(msgspec.Struct, tag="entries"):
    by_rank: Annotated[list[Entry], msgspec.Meta(max_length=MAX_WORLD_SIZE)]


class Pong(msgspec.Struct):
    at: float


Message = TypeVar("Message", Turn, Entry, Entries, Pong)


class Survey:
    def __init__(self, options: LinkOptions) -> None:
        self._options = options
        self._inbox: queue.Queue[tuple[int, object]] = queue.Queue()
        self._mesh = Mesh(options, self._on_frame, self._on_lost)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._mesh.close()

    def join(self) -> None:
        self._mesh.join()

    def run(self, machine: Machine) -> list[Entry]:
        """Every rank's entry, the same on all ranks."""
        size = self._options.world_size
        if self._options.rank > 0:
            self._receive(0, Turn, TURN_S * size)
            self._send(0, self._take_turn(machine))
            return self._receive(0, Entries, TURN_S * size).by_rank
        entries = [self._take_turn(machine)]
        for rank in range(1, size):
            self._send(rank, Turn())
            entries.append(self._receive(rank, Entry, TURN_S))
        for rank in range(1, size):
            self._send(rank, Entries(entries))
        return entries

    def _take_turn(self, machine: Machine) -> Entry:
        options = self._options
        targets = range(1, options.world_size) if options.rank == 0 else [options.next_rank]
        return Entry(machine, [self._measure(rank) for rank in targets])

    def _measure(self, rank: int) -> Measured:
        rate = None
        if rank == self._options.next_rank:
            rate = self._flood(rank, min(max(FLOOD_S, FLOOD_TRIPS * self._ping(rank)), MAX_FLOOD_S))
        # Afterwards, since a link may start on the relay and find its direct path meanwhile.
        rtt_s = statistics.median(self._ping(rank) for _ in range(PINGS))
        return Measured(rank, self._mesh.status(rank).direct, rtt_s, rate)

    def _ping(self, rank: int) -> float:
        started = time.monotonic()
        self._mesh.send(rank, _PING)
        return self._receive(rank, Pong, ANSWER_S).at - started

    def _flood(self, rank: int, seconds: float) -> float:
        """The second half's rate. Chunks grow as they arrive, so a slow link drains soon."""
        zeros = memoryview(bytes(MAX_CHUNK_BYTES))
        started = time.monotonic()
        in_flight: deque[int] = deque()
        arrivals = [(started, 0)]  # when, and how many bytes had come by then
        while True:
            while len(in_flight) < CHUNKS_IN_FLIGHT and time.monotonic() < started + seconds:
                size = arrivals[-1][1] // (2 * CHUNKS_IN_FLIGHT)
                in_flight.append(min(max(size, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES))
                self._mesh.send(rank, _PING, zeros[: in_flight[-1]])
            if not in_flight:
                break
            at = self._receive(rank, Pong, ANSWER_S).at
            arrivals.append((at, arrivals[-1][1] + in_flight.popleft()))
        ended, total = arrivals[-1]
        half_at, by_half = max(each for each in arrivals if each[0] <= (started + ended) / 2)
        return (total - by_half) / max(ended - half_at, 1e-6)

    def _send(self, rank: int, message: Turn | Entry | Entries) -> None:
        self._mesh.send(rank, _MESSAGE, msgspec.json.encode(message))

    def _receive(self, rank: int, kind: type[Message], timeout_s: float) -> Message:
        try:
            sender, message = self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            sender, message = rank, f"did not answer for {timeout_s} s"
        if sender == rank and isinstance(message, kind):
            return message
        what = message if isinstance(message, str) else "sent a message out of turn"
        raise P2PError(
            f"rank {sender} {what}. See what it printed, and run p2p doctor again on every rank."
        )

    def _on_frame(self, rank: int, frame: memoryview) -> None:
        if frame[:1] == _PING:
            self._mesh.send(rank, _PONG)
        elif frame[:1] == _PONG:
            self._inbox.put((rank, Pong(time.monotonic())))
        else:
            self._inbox.put((rank, msgspec.json.decode(frame[1:], type=Turn | Entry | Entries)))

    def _on_lost(self, rank: int, reason: str) -> None:
        # A neighbour may have its result, and leave, before ours has come from rank 0.
        if reason != CLOSED_CLEANLY or 0 in (rank, self._options.rank):
            self._inbox.put((rank, reason))
