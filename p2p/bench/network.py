"""Hosts that are far apart, on one machine.

Each host is a network namespace with loopback and a TUN device, and no route anywhere else. A
forwarder process makes them, and delays and paces the packets between them. Nothing has a name
in the file system, so all of it goes with that process, which ends when its owner does.
"""

import ctypes
import fcntl
import heapq
import itertools
import json
import math
import os
import random
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from p2p.bench.isolation import CLONE_NEWNET, isolate
from p2p.errors import P2PError

MAX_HOSTS = 250
MIN_QUEUE_S = 0.1
TUNSETIFF = 0x400454CA
TUN_WITHOUT_HEADER = 0x1001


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


class Network:
    """A context manager. Leaving it kills whatever still runs on its hosts.

    `bits_per_s` is each host's uplink, with a queue of one round trip (MIN_QUEUE_S at least).
    Each packet is lost with probability `loss`, and up to `jitter_s` late but still in order.
    """

    def __init__(
        self,
        hosts: int = 2,
        rtt_s: float = 0,
        bits_per_s: float | None = None,
        jitter_s: float = 0,
        loss: float = 0,
        seed: int = 0,
    ) -> None:
        self._shape = Shape(hosts, rtt_s, bits_per_s, jitter_s, loss, seed)

    def __enter__(self) -> Self:
        self._nsenter = _program("nsenter", package="util-linux")
        self._forwarder = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # A signal to the owner's process group must leave it alive to clean up.
            start_new_session=True,
        )
        try:
            self._namespaces = self._order(asdict(self._shape))["namespaces"]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._forwarder.communicate("\n")

    def address(self, host: int) -> str:
        return _address(range(self._shape.hosts)[host])

    def prefix(self, host: int) -> list[str]:
        """Put this before a command to run it on the host. The command keeps the process id."""
        process = Path(f"/proc/{self._forwarder.pid}")
        prefix = [self._nsenter, f"--net={process}/fd/{self._namespaces[host]}"]
        if not (process / "ns/user").samefile("/proc/self/ns/user"):
            prefix += [f"--user={process}/ns/user", "--preserve-credentials"]
        return [*prefix, "--"]

    def reshape(self, **changes: Any) -> None:
        """Change any of `rtt_s`, `bits_per_s`, `jitter_s` and `loss`. The others stay."""
        self._shape = replace(self._shape, **changes)
        self._order({"shape": asdict(self._shape)})

    def cut(self, host: int, other: int | None = None) -> None:
        """Drop every packet to and from `host`, or only those between it and `other`."""
        others = range(self._shape.hosts) if other is None else [other]
        self._order({"cut": [pair for end in others for pair in ((host, end), (end, host))]})

    def restore(self) -> None:
        """Undo every cut."""
        self._order({"cut": None})

    def _order(self, message: dict[str, Any]) -> dict[str, Any]:
        assert self._forwarder.stdin and self._forwarder.stdout
        print(json.dumps(message), file=self._forwarder.stdin, flush=True)
        reply = json.loads(self._forwarder.stdout.readline() or '{"error": "its forwarder died."}')
        if "error" in reply:
            raise P2PError(f"cannot emulate a network: {reply['error']}")
        return reply


def _address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def _program(name: str, package: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise P2PError(f"the `{name}` program is missing. Install it (apt install {package}).")
    return path


# The rest runs in the forwarder.


class Forwarder:
    def __init__(self, shape: Shape, devices: list[int]) -> None:
        self._shape, self._devices = shape, devices
        self._hosts = {socket.inet_aton(_address(host)): host for host in range(shape.hosts)}
        self._random = random.Random(shape.seed)
        self._cut: set[tuple[int, ...]] = set()
        self._uplink_free_at = [0.0] * shape.hosts
        self._last_due = [0.0] * shape.hosts
        self._order = itertools.count()
        self._flying: list[tuple[float, int, int, bytes]] = []

    def run(self) -> None:
        """Forward until the owner sends an empty line, or is gone."""
        while True:
            wait_s = max(0, self._flying[0][0] - time.monotonic()) if self._flying else None
            for ready in select.select([0, *self._devices], [], [], wait_s)[0]:
                if ready != 0:
                    self._take(self._devices.index(ready))
                elif line := sys.stdin.readline().strip():
                    order = json.loads(line)
                    if "shape" in order:
                        self._shape = Shape(**order["shape"])
                    elif order["cut"] is None:
                        self._cut = set()
                    else:
                        self._cut |= set(map(tuple, order["cut"]))
                    print("{}", flush=True)
                else:
                    return
            now = time.monotonic()
            while self._flying and self._flying[0][0] <= now:
                _, _, target, packet = heapq.heappop(self._flying)
                with suppress(OSError):
                    os.write(self._devices[target], packet)

    def _take(self, source: int) -> None:
        shape, now = self._shape, time.monotonic()
        with suppress(BlockingIOError):
            for _ in range(64):
                packet = os.read(self._devices[source], 2048)
                target = self._hosts.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                if target is None or (source, target) in self._cut:
                    continue
                leaves = now
                if shape.bits_per_s:
                    leaves = max(now, self._uplink_free_at[source])
                    if leaves - now > max(shape.rtt_s, MIN_QUEUE_S):
                        continue
                    leaves += len(packet) * 8 / shape.bits_per_s
                    self._uplink_free_at[source] = leaves
                if self._random.random() < shape.loss:
                    continue
                due = leaves + shape.rtt_s / 2 + self._random.random() * shape.jitter_s
                due = self._last_due[source] = max(due, self._last_due[source])
                heapq.heappush(self._flying, (due, next(self._order), target, packet))


def _make_host(host: int) -> tuple[int, int]:
    """Move to a new namespace and set it up. Returns descriptors of it and of its device."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise P2PError(f"cannot make a network namespace ({os.strerror(ctypes.get_errno())}).")
    try:
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"wan", TUN_WITHOUT_HEADER))
    except OSError as error:
        raise P2PError(
            f"cannot use /dev/net/tun ({error.strerror}). It needs the tun module (modprobe tun) "
            "and mode 0666; in a container, pass --device /dev/net/tun."
        ) from error
    commands = f"link set lo up\naddr add {_address(host)}/24 dev wan\nlink set wan up qlen 10000\n"
    ip = _program("ip", package="iproute2")
    subprocess.run([ip, "-batch", "-"], input=commands, text=True, check=True)
    return os.open("/proc/self/ns/net", os.O_RDONLY), device


def _kill_tenants(namespaces: list[int]) -> None:
    """A process left on a host would keep its namespace alive."""
    ours = {str(Path(f"/proc/self/fd/{namespace}").readlink()) for namespace in namespaces}
    killed = {os.getpid()}
    while True:
        before = len(killed)
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                pid = int(process.name)
                if pid not in killed and str((process / "ns/net").readlink()) in ours:
                    os.kill(pid, signal.SIGKILL)
                    killed.add(pid)
        if len(killed) == before:
            return


def _main() -> None:
    shape = Shape(**json.loads(sys.stdin.readline()))
    try:
        isolate()
        hosts = [_make_host(host) for host in range(shape.hosts)]
    except P2PError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        return
    namespaces = [namespace for namespace, _ in hosts]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        print(json.dumps({"namespaces": namespaces}), flush=True)
        Forwarder(shape, [device for _, device in hosts]).run()
    finally:
        _kill_tenants(namespaces)


if __name__ == "__main__":
    _main()
