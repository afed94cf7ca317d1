"""Carries packets between the hosts of an emulated network, late, paced and with losses."""

import itertools
import math
import os
import random
import select
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from p2p.cli.bench import packets
from p2p.errors import P2PError

MAX_HOSTS = 250
MIN_QUEUE_S = 0.1
# Waking costs more than copying. So packets in a stream arrive in clumps of up to this long, when
# the last of them is due. A stream has no gaps, or has many clumps under way.
CLUMP_S = 0.001
STREAM_CLUMPS = 16
# With this many clumps under way in all, the forwarder wakes once in a tick at most.
BUSY_CLUMPS = 32
TICK_S = 0.0005
MAX_READS = 512


@dataclass(frozen=True)
class Shape:
    hosts: int
    rtt_s: float
    bits_per_s: float | None
    jitter_s: float
    loss: float
    seed: int

    def __post_init__(self) -> None:
        if not 1 <= self.hosts <= MAX_HOSTS:
            raise P2PError(f"an emulated network has 1 to {MAX_HOSTS} hosts, not {self.hosts}.")
        delays_fit = all(0 <= delay < math.inf for delay in (self.rtt_s, self.jitter_s))
        rate_fits = self.bits_per_s is None or self.bits_per_s > 0
        if not (delays_fit and rate_fits and 0 <= self.loss <= 1):
            raise P2PError("give delays of 0 or more, a bandwidth above 0, and a loss of 0 to 1.")


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


@dataclass(slots=True)
class Clump:
    left_from: float
    due: float
    batches: list[tuple[int, bytes]]  # each with its target


class Uplink:
    """Decides when what one host sends arrives, if it does. No I/O."""

    def __init__(self, chance: random.Random) -> None:
        self._random = chance.random
        self.free_at = 0.0
        self.flying: deque[Clump] = deque()

    def send(self, batch: bytes, target: int, shape: Shape, now: float) -> None:
        count, wire_bytes = packets.measure(batch)
        byte_s = 8 / shape.bits_per_s if shape.bits_per_s else 0
        room_s = max(shape.rtt_s, MIN_QUEUE_S) - max(0, self.free_at - now)
        if wire_bytes * byte_s <= min(room_s, CLUMP_S) and not shape.loss:
            self._launch(batch, target, shape, now)
            return
        packet_s = wire_bytes / count * byte_s
        queued = min(count, math.ceil(room_s / packet_s)) if packet_s else count
        longest = max(1, int(CLUMP_S / packet_s)) if packet_s else count
        fates = [(self._random() < shape.loss, number // longest) for number in range(queued)]
        first = 0
        for (lost, _), run in itertools.groupby(fates):
            end = first + len(list(run))
            part = batch if end - first == count else packets.part(batch, first, end)
            self._launch(part, None if lost else target, shape, now)
            first = end

    def _launch(self, batch: bytes, target: int | None, shape: Shape, now: float) -> None:
        """A batch with no target is lost, after it has taken its time on the wire."""
        count, wire_bytes = packets.measure(batch)
        leaves = max(now, self.free_at)
        self.free_at = leaves + (wire_bytes * 8 / shape.bits_per_s if shape.bits_per_s else 0)
        if target is None:
            return
        due = self.free_at + shape.rtt_s / 2
        if shape.jitter_s:
            due += shape.jitter_s * self._random() ** (1 / count)  # the latest of `count` draws
        last = self.flying[-1] if self.flying else None
        streaming = leaves > now or len(self.flying) > STREAM_CLUMPS
        if last and (due <= last.due or (streaming and self.free_at - last.left_from < CLUMP_S)):
            last.due = max(due, last.due)
            last.batches.append((target, batch))
        else:
            self.flying.append(Clump(leaves, due, [(target, batch)]))


class Forwarder:
    def __init__(self, shape: Shape, devices: list[int]) -> None:
        self.shape = shape
        self.cut: set[tuple[int, ...]] = set()
        self._devices = devices
        self._hosts: dict[bytes | None, int] = {
            socket.inet_aton(address(host)): host for host in range(shape.hosts)
        }
        chance = random.Random(shape.seed)
        self._uplinks = {device: Uplink(chance) for device in devices}

    def run_until_readable(self, orders: int) -> None:
        while True:
            ready = self._wait(orders)
            woke = time.monotonic()
            if orders in ready:
                return
            for device in ready:
                self._take(device)
            flying = sum(map(self._deliver, self._uplinks.values()))
            if flying > BUSY_CLUMPS and (rest_s := woke + TICK_S - time.monotonic()) > 0:
                time.sleep(rest_s)

    def _wait(self, orders: int) -> list[int]:
        """The descriptors to read now.

        What a host sends while its uplink is busy would only queue, so it does not wake us.
        """
        now, until = time.monotonic(), math.inf
        watched, busy = [orders], []
        for device, uplink in self._uplinks.items():
            if uplink.flying:
                until = min(until, uplink.flying[0].due)
            if uplink.free_at > now + TICK_S:
                until = min(until, uplink.free_at - TICK_S / 2, now + 2 * CLUMP_S)
                busy.append(device)
            else:
                watched.append(device)
        wait_s = None if until == math.inf else max(0, until - now)
        return select.select(watched, [], [], wait_s)[0] + busy

    def _take(self, device: int) -> None:
        source, uplink = self._devices.index(device), self._uplinks[device]
        with suppress(BlockingIOError):
            for _ in range(MAX_READS):
                batch = os.read(device, packets.MAX_BATCH_BYTES)
                target = self._hosts.get(packets.destination(batch))
                if target is not None and (source, target) not in self.cut:
                    uplink.send(batch, target, self.shape, time.monotonic())

    def _deliver(self, uplink: Uplink) -> int:
        """Returns how many clumps are still under way."""
        flying = uplink.flying
        while flying and flying[0].due <= time.monotonic():
            with suppress(OSError):  # a host has taken its device down
                for target, batch in flying.popleft().batches:
                    os.write(self._devices[target], batch)
        return len(flying)
