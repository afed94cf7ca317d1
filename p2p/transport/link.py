"""One two-way link: its frames, its heartbeat, and what is known of its path."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import iroh

from p2p.transport import calls, frames
from p2p.transport.calls import Steps
from p2p.transport.endpoint import is_gone
from p2p.transport.frames import MAX_FRAME_BYTES, BadFrame
from p2p.transport.heartbeat import Heartbeat, Silence
from p2p.transport.jobs import Job
from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.peers import printable
from p2p.transport.receiver import receive
from p2p.transport.streams import Inlet, Outlet, Padding
from p2p.transport.windows import PACKET_BYTES, Path, Windows, burst_bytes

log = logging.getLogger(__name__)

CLOSED_CLEANLY = "closed its link cleanly"
AT_ONCE_BYTES = 256 * 1024  # a larger frame is copied by the link's thread, and not the caller's
LAST_FRAMES_S = 0.5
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


class Link:
    """Lives on the event loop. Any thread may call `send` and `status`."""

    def __init__(
        self,
        options: LinkOptions,
        name: str | None,
        connections: Connections,
        on_frame: OnFrame,
        on_lost: OnLost,
    ) -> None:
        """Its path is logged if it has a `name`, which reads on from "link"."""
        self._options, self._name, self._on_lost = options, name, on_lost
        self._connections = [connection for connection, _ in connections]
        self._sending = threading.Lock()
        self._open = True
        self._ended = asyncio.Event()
        self._heartbeat, self._windows = Heartbeat(), Windows(time.monotonic())
        self._paths: list[Path] = []
        self._burst_bytes = PACKET_BYTES
        self._direct: bool | None = None
        self._logged_rtt_s = 0.0
        self._inlets = [Inlet(connection) for connection in self._connections]
        self._outlets = [Outlet(connection, self._broken) for connection in self._connections]
        on_ring = len(connections) > 1
        self._paddings = [Padding(stream, self._broken) for _, stream in connections if on_ring]
        self._jobs = [
            Job(receive(self._inlets, on_frame, self._heartbeat.time_frame), self._received_all),
            Job(self._hear_heartbeats(), self._broken),
            *(outlet.job for outlet in self._outlets),
            *(job for padding in self._paddings for job in padding.jobs),
        ]
        self._look_at_paths()
        self._tasks = [asyncio.create_task(self._watch())]

    def keep_windows_open(self) -> None:
        """For a link that steps leave by."""
        if len(self._tasks) == 1 and self._open:
            self._tasks.append(asyncio.create_task(self._keep_windows_open()))

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        views = [view.cast("B") for part in parts if (view := memoryview(part)).nbytes]
        size = sum(map(len, views))
        if size > MAX_FRAME_BYTES:
            raise LinkError(
                f"a message of {size} bytes {self._name} is over the limit of "
                f"{MAX_FRAME_BYTES}. Lower max_num_batched_tokens."
            )
        width = min(1 + size // self._burst_bytes, len(self._outlets))
        stripes = frames.stripe(views, size, width)
        with self._sending:
            for outlet, stripe in zip(self._outlets, stripes, strict=False):
                if stripe and self._open:
                    outlet.write(stripe, at_once=size <= AT_ONCE_BYTES)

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
        )

    async def close(self, timeout_s: float) -> None:
        """iroh drops what is undelivered, so the peer hangs up, once it has read to the end."""
        with self._sending:
            self._open = False
            self._outlets[0].finish()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), timeout_s)
        self._end("did not take the last frames in time")
        await asyncio.gather(*self._tasks, return_exceptions=True)
        # Each of these keeps the UDP port bound, and the caller may keep the mesh.
        self._connections, self._tasks = [], []
        for inlet in self._inlets:
            inlet.close()

    def _end(self, reason: str) -> None:
        if self._ended.is_set():
            return
        self._open = False
        self._ended.set()
        for connection in self._connections:
            connection.close(0, f"the other end {reason}".encode())
        # Only now: a job's streams end with it, which the peer would take for a clean close.
        for job in self._jobs:
            job.close()
        for task in self._tasks:
            task.cancel()
        self._on_lost(reason)

    def _received_all(self, error: Exception | None) -> None:
        self._end(CLOSED_CLEANLY if error is None else self._reason(error))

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
                    peer, wait_s = self._connections[0].remote_id(), max(timeout_s / 2, PROBE_S)
                    gone = asyncio.create_task(is_gone(peer, relay, self._options, wait_s))
                    probes.callback(gone.cancel)
                may_move = gone is not None and not (gone.done() and gone.result())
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
        switched, self._direct = direct != self._direct, direct
        self._heartbeat.smoothed_rtt_s = paths[0].rtt_s
        if switched:
            self._heartbeat.change_path()
            self._windows.change_path()
        rtt_s = self._heartbeat.rtt_s
        self._burst_bytes = burst_bytes(paths, rtt_s)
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
            )
    return None
