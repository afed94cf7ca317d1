"""One two-way link: its frames, its heartbeat, and what is known of its path."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import iroh

from p2p.transport import calls, frames, widening
from p2p.transport.calls import Steps
from p2p.transport.endpoint import Endpoint, is_gone
from p2p.transport.frames import MAX_FRAME_BYTES, BadFrame, Piece
from p2p.transport.heartbeat import Heartbeat, Silence
from p2p.transport.jobs import Job
from p2p.transport.lanes import MAX_LANES, Lanes
from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.peers import printable
from p2p.transport.receiver import Receiver
from p2p.transport.streams import Inlet, Outlet, Padding
from p2p.transport.windows import Path, Windows

log = logging.getLogger(__name__)

CLOSED_CLEANLY = "closed its link cleanly"
AT_ONCE_BYTES = 256 * 1024  # a larger frame is copied by the link's thread, and not the caller's
LAST_FRAMES_S = 0.5
LOOK_S, IDLE_LOOK_S = 0.025, 0.2
PROBE_S = 2  # at least, for a peer to answer through a relay
FAILOVER_S = 20  # iroh leaves a dead direct path for the relay after 15 s, which cannot be set

OnFrame = Callable[[memoryview], None]
OnLost = Callable[[str], None]  # the reason reads on from "it"
# Each connection, with the stream on which the two ends greeted.
Connections = list[tuple[iroh.Connection, iroh.BiStream]]


@dataclass(frozen=True)
class LinkStatus:
    direct: bool
    rtt_s: float  # the least of late, so without time spent in queues
    sent_bytes: int
    received_bytes: int
    queued_bytes: int  # given to `send`, and not yet to iroh, which holds up to 10 MB a connection
    window_bytes: int = 0  # the congestion windows: QUIC sends this much a round trip at most
    bytes_per_s: float | None = None  # how fast our large frames arrive, as the peer timed them
    address: str = ""  # of the peer as its packets come, on a direct path
    connections: int = 1  # that our frames go by


class Link:
    """Lives on the event loop. Any thread may call `send` and `status`."""

    def __init__(
        self,
        endpoint: Endpoint,
        options: LinkOptions,
        name: str | None,
        connections: Connections,
        on_frame: OnFrame,
        on_lost: OnLost,
    ) -> None:
        """Its path is logged if it has a `name`, which reads on from "link"."""
        self._options, self._name, self._on_lost = options, name, on_lost
        self._connections = [connection for connection, _ in connections]
        self._peer, self._widening = self._connections[0].remote_id(), endpoint.widening
        self._sending = threading.Lock()
        self._open = True
        self._ended = asyncio.Event()
        self._heartbeat = Heartbeat(self._widening.expect(self._peer, self._take_lane))
        self._windows, self._lanes = Windows(time.monotonic()), Lanes(len(connections))
        self._paths: list[Path] = []
        self._direct: bool | None = None
        self._logged_rtt_s = self._moving_until = 0.0
        self._frames_sent = 0
        self._receiver = Receiver(on_frame, self._heartbeat.time_frame)
        self._added_in: list[iroh.Connection] = []
        self._added_out: list[iroh.Connection] = []
        self._inlets: list[Inlet] = []
        self._reading = 0  # how many of those still work
        self._outlets = [Outlet(connection, self._broken) for connection in self._connections]
        on_ring = len(connections) > 1
        self._paddings = [Padding(stream, self._broken) for _, stream in connections if on_ring]
        self._jobs = [
            Job(self._hear_heartbeats(), self._broken),
            *(outlet.job for outlet in self._outlets),
            *(job for padding in self._paddings for job in padding.jobs),
        ]
        for connection in self._connections:
            self._read(connection, is_added=False)
        self._look_at_paths()
        self._is_padded = False
        self._tasks = [asyncio.create_task(self._watch())]
        if on_ring:
            self._tasks.append(asyncio.create_task(self._widen(endpoint.inner)))

    def keep_windows_open(self) -> None:
        """For a link that steps leave by."""
        if self._open and not self._is_padded:
            self._is_padded = True
            self._tasks.append(asyncio.create_task(self._keep_windows_open()))

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        views = [view.cast("B") for part in parts if (view := memoryview(part)).nbytes]
        size = sum(map(len, views))
        if size > MAX_FRAME_BYTES:
            raise LinkError(
                f"a message of {size} bytes {self._name} is over the limit of "
                f"{MAX_FRAME_BYTES}. Lower max_num_batched_tokens."
            )
        with self._sending:
            if self._open:
                count, dealt = self._lanes.deal(size, time.monotonic())
                pieces = frames.cut(self._frames_sent, views, size, count)
                self._frames_sent += 1
                for lane, number in dealt:
                    self._outlets[lane].write(pieces[number], at_once=size <= AT_ONCE_BYTES)

    def status(self) -> LinkStatus:
        sent = sum(outlet.written_bytes for outlet in self._outlets)
        return LinkStatus(
            direct=bool(self._direct),
            rtt_s=self._heartbeat.rtt_s,
            sent_bytes=sent,
            received_bytes=sum(inlet.received_bytes for inlet in self._inlets),
            queued_bytes=sum(outlet.accepted_bytes for outlet in self._outlets) - sent,
            window_bytes=sum(path.window_bytes for path in self._paths),
            bytes_per_s=self._heartbeat.bytes_per_s,
            address=self._paths[0].address if self._direct else "",
            connections=min(self._lanes.wanted, len(self._outlets)),
        )

    async def close(self, timeout_s: float) -> None:
        """iroh drops what is undelivered, so the peer hangs up, once it has read to the end."""
        with self._sending:
            if self._open:
                end = Piece(self._frames_sent, 0, pieces=0)
                self._outlets[0].write([memoryview(end.pack())], at_once=False)
            self._open = False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), timeout_s)
        self._end("did not take the last frames in time")
        await asyncio.gather(*self._tasks, return_exceptions=True)
        # Each of these keeps the UDP port bound, and the caller may keep the mesh.
        self._connections, self._added_in, self._added_out, self._tasks = [], [], [], []
        for inlet in self._inlets:
            inlet.close()

    def _end(self, reason: str) -> None:
        if self._ended.is_set():
            return
        self._open = False
        self._ended.set()
        self._widening.forget(self._peer, self._heartbeat.tag)
        for connection in (*self._connections, *self._added_in, *self._added_out):
            connection.close(0, f"the other end {reason}".encode())
        # Only now: a job's streams end with it, and the peer would not learn the reason.
        for job in self._jobs:
            job.close()
        for task in self._tasks:
            task.cancel()
        self._on_lost(reason)

    def _read(self, connection: iroh.Connection, is_added: bool) -> None:
        self._inlets.append(inlet := Inlet(connection))
        self._reading += 1
        on_end = partial(self._read_all, inlet, is_added)
        self._jobs.append(Job(self._receiver.read(inlet), on_end))

    def _read_all(self, inlet: Inlet, is_added: bool, error: Exception | None) -> None:
        self._reading -= 1
        if not (self._reading and isinstance(error, iroh.IrohError)):
            self._end(CLOSED_CLEANLY if error is None else self._reason(error))
        elif inlet.received_bytes or not is_added:  # Else the peer gave up waiting for our answer.
            self._broken(error)

    def _take_lane(self, connection: iroh.Connection) -> None:
        if len(self._added_in) >= MAX_LANES:
            return connection.close(0, b"")
        self._added_in.append(connection)
        self._read(connection, is_added=True)

    async def _widen(self, endpoint: iroh.Endpoint) -> None:
        lanes, calls_left = self._lanes, MAX_LANES
        calling: set[asyncio.Task[None]] = set()

        async def add_lane() -> None:
            address, tag = self._paths[0].address, self._heartbeat.peers_tag
            if connection := await widening.call(endpoint, self._peer, address, tag):
                outlet = Outlet(connection, self._broken)
                self._jobs.append(outlet.job)
                with self._sending:
                    self._added_out.append(connection)
                    self._outlets.append(outlet)
                    lanes.add()

        while True:
            is_busy = lanes.needs_looks(time.monotonic())
            await asyncio.sleep(max(self._heartbeat.rtt_s / 2, LOOK_S) if is_busy else IDLE_LOOK_S)
            if is_busy:
                self._look_at_paths()
            missing = min(lanes.wanted - len(self._outlets) - len(calling), calls_left)
            for _ in range(missing if self._direct and self._heartbeat.peers_tag else 0):
                calls_left -= 1
                calling.add(task := asyncio.create_task(add_lane()))
                task.add_done_callback(calling.discard)
                self._tasks.append(task)

    def _broken(self, error: Exception | None) -> None:
        """Frames that came before the break are still read, and a clean end may follow them."""
        if error is not None:
            asyncio.get_running_loop().call_later(LAST_FRAMES_S, self._end, self._reason(error))

    def _reason(self, error: Exception) -> str:
        if isinstance(error, BadFrame):
            return str(error)
        if isinstance(error, iroh.IrohError):
            causes = (connection.close_reason() for connection in self._connections)
            return f"dropped its link ({printable(next(filter(None, causes), error.message()))})"
        log.debug("handling a frame on the link %s failed", self._name, exc_info=error)
        return f"sent a frame that could not be handled ({printable(str(error))})"

    async def _watch(self) -> None:
        """Send heartbeats, and end the link when no packet at all comes back.

        Any packet counts, so a slow link is alive in the middle of a frame, and the peer's iroh
        thread acknowledges a heartbeat even while the peer's GIL is held. Silence is counted in
        beats, so a stall of our own counts as one.

        A dead direct path is as silent as a dead peer. If a relay stands by, the link waits for
        iroh to move there, unless the peer turns out to be gone from the relay too.
        """
        most_s = self._options.silence_timeout_s
        least_s = self._options.healthy_silence_s or most_s
        silence, beat_s, packets = Silence(least_s, most_s), min(0.5, least_s / 8), 0
        gone: asyncio.Task[bool] | None = None
        with ExitStack() as probes:
            while True:
                with suppress(iroh.IrohError):
                    beat = self._heartbeat.beat(time.monotonic())
                    calls.send_datagram(self._connections[0], beat)
                await asyncio.sleep(beat_s)
                before = packets
                packets = sum(calls.stats(each).udp_rx_datagrams for each in self._connections)
                silence.tick(beat_s, heard=packets > before)
                self._look_at_paths()
                silent_s = silence.lasted_s
                timeout_s = silence.limit_s(self._heartbeat.smoothed_rtt_s)
                if silent_s < timeout_s / 4:
                    probes.close()
                    gone = None
                elif gone is None and (relay := _spare_relay(self._connections)):
                    wait_s = max(timeout_s / 2, PROBE_S)
                    gone = asyncio.create_task(is_gone(self._peer, relay, self._options, wait_s))
                    probes.callback(gone.cancel)
                may_move = gone is not None and not (gone.done() and gone.result())
                may_move |= time.monotonic() < self._moving_until
                if silent_s >= (max(timeout_s, FAILOVER_S) if may_move else timeout_s):
                    break
        self._end(f"has been silent for {silent_s:.2g} s")

    def _hear_heartbeats(self) -> Steps[None]:
        while True:
            beat = yield from calls.read_datagram(self._connections[0])
            now, status = time.monotonic(), self.status()
            self._heartbeat.hear(beat, now, status.sent_bytes + status.received_bytes)

    def _look_at_paths(self) -> None:
        paths = [path for each in self._connections if (path := _selected_path(each))]
        if len(paths) < len(self._connections):
            return
        self._paths = paths
        direct = all(path.direct for path in paths)
        if self._direct and not direct:  # The peer may go on trying the dead path for as long.
            self._moving_until = time.monotonic() + FAILOVER_S
        switched, self._direct = direct != self._direct, direct
        self._heartbeat.smoothed_rtt_s = paths[0].rtt_s
        if switched:
            self._heartbeat.change_path()
            self._windows.change_path()
        rtt_s = self._heartbeat.rtt_s
        with self._sending:
            added = map(_selected_path, self._added_out)
            self._lanes.look([*paths, *added], rtt_s, time.monotonic())
        low, high = sorted((rtt_s, self._logged_rtt_s))
        if self._name and (switched or high > 2 * low + 0.02):
            self._logged_rtt_s = rtt_s
            log.info(
                "link %s: %s, round trip %s ms",
                self._name,
                "direct" if direct else "relayed",
                round(rtt_s * 1000) or "under 1",
            )

    async def _keep_windows_open(self) -> None:
        while True:
            status = self.status()
            sizes = self._windows.padding(
                self._paths, status.rtt_s, status.sent_bytes, time.monotonic()
            )
            for number, size in sizes.items():
                self._paddings[number].add(size)
            if self._windows.opening:
                await asyncio.sleep(status.rtt_s / 2)
                self._look_at_paths()
            else:
                await asyncio.sleep(0.5)


def _spare_relay(connections: list[iroh.Connection]) -> str | None:
    """The relay that iroh would move to, as iroh knows it."""
    paths = (path for each in connections for path in calls.paths(each))
    return next(
        (path.remote_addr for path in paths if path.is_relay and not path.is_selected), None
    )


def _selected_path(connection: iroh.Connection) -> Path | None:
    for path in calls.paths(connection):
        if path.is_selected:
            stats = path.stats
            return Path(
                path.is_ip,
                path.rtt_ms / 1e3,
                stats.cwnd,
                stats.udp_tx_bytes,
                stats.congestion_events,
                path.remote_addr,
                stats.lost_bytes,
            )
    return None
