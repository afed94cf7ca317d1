"""One two-way link: its frames, its heartbeat, and what is known of its path."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import iroh

from p2p.link.frames import MAX_FRAME_BYTES, BadFrame, FrameDecoder, header
from p2p.link.options import LinkError, LinkOptions
from p2p.link.peers import printable
from p2p.link.streams import Reader, Writer

log = logging.getLogger(__name__)

CLOSED_CLEANLY = "closed its link cleanly"
MIN_READ_BYTES = 64 * 1024
MAX_READ_BYTES = 1024 * 1024
MAX_PAUSE_S = 0.002
PADDING_BYTES = 2 * 1024 * 1024
PADDING_S = 2
RTT_SAMPLES = 30

OnFrame = Callable[[int, memoryview], None]
OnLost = Callable[[int, str], None]


@dataclass(frozen=True)
class LinkStatus:
    direct: bool
    rtt_s: float  # the least of late, so without time spent in queues; in whole milliseconds
    sent_bytes: int
    received_bytes: int
    queued_bytes: int  # given to `send`, and not yet to iroh
    window_bytes: int = 0  # the congestion window: QUIC sends this much a round trip at most
    bytes_per_s: float | None = None  # what the path delivered when last it was the limit


class Link:
    """Lives on the event loop. Any thread may call `send` and `status`."""

    def __init__(
        self,
        options: LinkOptions,
        rank: int,
        connection: iroh.Connection,
        stream: iroh.BiStream,
        on_frame: OnFrame,
        on_lost: OnLost,
    ) -> None:
        self._options, self._rank, self._connection = options, rank, connection
        self._on_frame, self._on_lost = on_frame, on_lost
        self._outgoing = stream.send()
        self._reader, self._writer = Reader(stream.recv()), Writer(self._outgoing)
        self._received_bytes = self._window_bytes = 0
        self._timed_frame, self._timed_from = 0, (0.0, 0)
        self._direct: bool | None = None
        self._rtts_s: deque[float] = deque(maxlen=RTT_SAMPLES)
        self._rtt_s = self._logged_rtt_s = 0.0
        self._ended = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._look_at_path()
        for job in (self._receive(), self._watch(), self._discard_padding()):
            self._spawn(job)

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        views = [view.cast("B") for part in parts if (view := memoryview(part)).nbytes]
        size = sum(map(len, views))
        if size > MAX_FRAME_BYTES:
            raise LinkError(
                f"a message of {size} bytes for rank {self._rank} is over the limit of "
                f"{MAX_FRAME_BYTES}. Lower max_num_batched_tokens."
            )
        self._writer.write([memoryview(header(size)), *views])

    def status(self) -> LinkStatus:
        sent = self._writer.written_bytes
        queued = self._writer.accepted_bytes - sent
        return LinkStatus(
            bool(self._direct), self._rtt_s, sent, self._received_bytes, queued, self._window_bytes
        )

    async def close(self, timeout_s: float) -> None:
        """iroh drops what is undelivered, so the peer hangs up, once it has read to the end."""
        with suppress(TimeoutError, iroh.IrohError):
            async with asyncio.timeout(timeout_s):
                await self._writer.drain()
                if not self._ended.is_set():
                    self._writer.close()
                    await self._outgoing.finish()
                    await self._ended.wait()
        self._end("did not take the last frames in time")
        await asyncio.gather(*self._tasks, return_exceptions=True)
        # Each of these keeps the UDP port bound, and the caller may keep the mesh.
        del self._connection, self._outgoing, self._reader

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _end(self, reason: str) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        self._writer.close()
        self._connection.close(0, f"rank {self._rank} {reason}".encode())
        for task in self._tasks:
            task.cancel()
        self._on_lost(self._rank, reason)

    async def _receive(self) -> None:
        decoder = FrameDecoder()
        try:
            while True:
                await self._reader.wait(min(decoder.missing + MIN_READ_BYTES, MAX_READ_BYTES))
                with self._reader.take() as data:
                    if not data:
                        break
                    self._received_bytes += len(data)
                    for frame in decoder.feed(data):
                        self._on_frame(self._rank, frame)
                # A read that is ready does not yield, and other links need their turn.
                await asyncio.sleep(self._pause_s(decoder))
            decoder.end()
            self._end(CLOSED_CLEANLY)
        except BadFrame as error:
            self._end(str(error))
        except iroh.IrohError as error:
            cause = self._connection.close_reason() or error.message()
            self._end(f"dropped its link ({printable(cause)})")
        except Exception as error:
            log.debug("handling a frame from rank %d failed", self._rank, exc_info=True)
            self._end(f"sent a frame that could not be handled ({printable(str(error))})")

    def _pause_s(self, decoder: FrameDecoder) -> float:
        """How long to leave a frame to arrive, rather than wake for each of its packets.

        It is well within the time that the rest would take at the rate so far.
        """
        now = time.monotonic()
        if not decoder.missing or decoder.count != self._timed_frame:
            self._timed_frame, self._timed_from = decoder.count, (now, self._received_bytes)
            return 0
        since, bytes_then = self._timed_from
        rest_s = decoder.missing * (now - since) / (self._received_bytes - bytes_then)
        return min(rest_s / 3, MAX_PAUSE_S) if rest_s > 0.003 else 0

    async def _watch(self) -> None:
        """Send heartbeats, and end the link when no packet at all comes back.

        Any packet counts, so a slow link is alive in the middle of a frame. A heartbeat is a
        datagram that wakes no Python: the peer's iroh thread acknowledges it even while the
        peer's GIL is held. Silence is counted in beats, so a stall of our own counts as one.
        """
        timeout_s = self._options.silence_timeout_s
        beat_s = min(0.5, timeout_s / 10)
        packets = silent_beats = beats = 0
        while silent_beats * beat_s < timeout_s:
            with suppress(iroh.IrohError):
                self._connection.send_datagram(b"\0")
            await asyncio.sleep(beat_s)
            before, packets = packets, self._connection.stats().udp_rx_datagrams
            silent_beats = silent_beats + 1 if packets == before else 0
            self._look_at_path()
            beats += 1
            if beats % 100 == 0:
                await self._discard_heartbeats()
        self._end(f"has been silent for {timeout_s:g} s")

    async def _discard_heartbeats(self) -> None:
        with suppress(TimeoutError, iroh.IrohError):
            async with asyncio.timeout(0.05):
                while True:
                    await self._connection.read_datagram()

    def _look_at_path(self) -> None:
        path = next((path for path in self._connection.paths() if path.is_selected), None)
        if path is None:
            return
        switched = path.is_ip != self._direct
        if switched:
            self._rtts_s.clear()
            if self._rank == self._options.next_rank:
                self._spawn(self._open_window())
        self._window_bytes = path.stats.cwnd
        self._rtts_s.append(path.rtt_ms / 1000)
        self._direct, self._rtt_s = path.is_ip, min(self._rtts_s)
        low, high = sorted((self._rtt_s, self._logged_rtt_s))
        if switched or high > 2 * low + 0.02:
            self._logged_rtt_s = self._rtt_s
            log.info(
                "link from rank %d to rank %d: %s, round trip %s ms",
                self._options.rank,
                self._rank,
                "direct" if path.is_ip else "relayed",
                round(self._rtt_s * 1000) or "under 1",
            )

    async def _open_window(self) -> None:
        """Send padding, so that the first steps do not pay for QUIC's slow start.

        It has a stream of its own, which frames overtake, and stops early on a slow link.
        """
        with suppress(iroh.IrohError):
            stream = await self._connection.open_uni()
            await stream.set_priority(-1)
            writer = Writer(stream)
            try:
                writer.write([memoryview(bytes(PADDING_BYTES))])
                async with asyncio.timeout(PADDING_S):
                    await writer.drain()
                    await stream.finish()
                    await stream.stopped()
            except TimeoutError:
                writer.close()
                await stream.reset(0)
            finally:
                writer.close()

    async def _discard_padding(self) -> None:
        while self._connection.close_reason() is None:
            with suppress(iroh.IrohError):
                stream = await self._connection.accept_uni()
                while await stream.read(MAX_READ_BYTES):
                    await asyncio.sleep(0.005)
