"""Hosts that are far apart, on one machine.

Each host is a network namespace with loopback and a TUN device, and no route anywhere else. A
forwarder process makes them, and delays and paces the packets between them. Nothing has a name
in the file system, so all of it goes with that process, which ends when its owner does.
"""

import ctypes
import fcntl
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from p2p.cli.bench.forwarder import Forwarder, Shape, address
from p2p.cli.bench.isolation import CLONE_NEWNET, isolate
from p2p.errors import P2PError
from p2p.machine.priority import wake_promptly

TUNSETIFF = 0x400454CA
TUNSETOFFLOAD = 0x400454D0
TUN_WITH_VIRTIO_HEADER = 0x5001
TCP_AND_UDP_BATCHES = 0x63
TCP_BUFFERS = f"4096 131072 {64 * 2**20}"


class Network:
    """A context manager. Leaving it kills whatever still runs on its hosts.

    `bits_per_s` is each host's uplink, with a queue of one round trip (100 ms at least).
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
        return address(range(self._shape.hosts)[host])

    def namespace(self, host: int) -> str:
        """A path to give `enter`."""
        return f"/proc/{self._forwarder.pid}/fd/{self._namespaces[host]}"

    def prefix(self, host: int) -> list[str]:
        """Put this before a command to run it on the host. The command keeps the process id."""
        process = Path(f"/proc/{self._forwarder.pid}")
        prefix = [self._nsenter, f"--net={self.namespace(host)}"]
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


@contextmanager
def enter(namespace: str) -> Iterator[None]:
    """Put this thread, and those that it starts, on a host. Call `isolate` first."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open("rb") as home, Path(namespace).open("rb") as away:
        if libc.setns(away.fileno(), CLONE_NEWNET) != 0:
            raise P2PError(f"cannot enter an emulated host ({os.strerror(ctypes.get_errno())}).")
        try:
            yield
        finally:
            libc.setns(home.fileno(), CLONE_NEWNET)


def _program(name: str, package: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise P2PError(f"the `{name}` program is missing. Install it (apt install {package}).")
    return path


# The rest runs in the forwarder.


def _make_host(host: int) -> tuple[int, int]:
    """Move to a new namespace and set it up. Returns descriptors of it and of its device."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise P2PError(f"cannot make a network namespace ({os.strerror(ctypes.get_errno())}).")
    try:
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"wan", TUN_WITH_VIRTIO_HEADER))
    except OSError as error:
        raise P2PError(
            f"cannot use /dev/net/tun ({error.strerror}). It needs the tun module (modprobe tun) "
            "and mode 0666; in a container, pass --device /dev/net/tun."
        ) from error
    # Linux before 6.2 has no UDP batches and refuses. TCP then has none either, to be fair.
    with suppress(OSError):
        fcntl.ioctl(device, TUNSETOFFLOAD, TCP_AND_UDP_BATCHES)
    # By default TCP keeps 4 MB in flight at most. In some containers these are read-only.
    for name in ("tcp_rmem", "tcp_wmem"):
        with suppress(OSError):
            Path("/proc/sys/net/ipv4", name).write_text(TCP_BUFFERS)
    commands = f"link set lo up\naddr add {address(host)}/24 dev wan\nlink set wan up qlen 10000\n"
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


def _run_ahead_of_the_hosts() -> None:
    """A wire does not wait for a busy host."""
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    except PermissionError:
        wake_promptly()


def _serve(forwarder: Forwarder) -> None:
    """Forward until the owner sends an empty line, or is gone."""
    while True:
        forwarder.run_until_readable(sys.stdin.fileno())
        if not (line := sys.stdin.readline().strip()):
            return
        order = json.loads(line)
        if "shape" in order:
            forwarder.shape = Shape(**order["shape"])
        elif order["cut"] is None:
            forwarder.cut.clear()
        else:
            forwarder.cut |= set(map(tuple, order["cut"]))
        print("{}", flush=True)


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
    _run_ahead_of_the_hosts()
    try:
        print(json.dumps({"namespaces": namespaces}), flush=True)
        _serve(Forwarder(shape, [device for _, device in hosts]))
    finally:
        _kill_tenants(namespaces)


if __name__ == "__main__":
    _main()
