"""Measures a link between two processes: `python -m p2p.bench.link [--rtt-ms 50] [--mbit 100]`."""

import argparse
import queue
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from p2p.bench.isolation import isolate
from p2p.bench.network import Network
from p2p.errors import P2PError
from p2p.link.mesh import Mesh
from p2p.link.options import LinkOptions

KIB = 1024
SETTLE_S = 2.5
CASE_S = 2
CPU_TIME = struct.Struct("d")


def spin() -> None:
    while True:
        pass


def run_rank(rank: int, folder: Path, busy: bool) -> None:
    """Rank 1's main thread answers each frame in a few bytes, as a last stage answers a step."""
    inbox: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
    options = LinkOptions(rank, 2, rendezvous=folder, join_timeout_s=60)
    with Mesh(options, lambda _, frame: inbox.put(frame), lambda *_: inbox.put(None)) as mesh:
        mesh.join()
        time.sleep(SETTLE_S)
        if busy:
            threading.Thread(target=spin, daemon=True).start()
        if rank == 1:
            while inbox.get() is not None:
                mesh.send(0, CPU_TIME.pack(time.process_time()))
            return

        receiver_cpu_s: list[float] = []

        def trip(payload: bytes, frames: int = 1) -> float:
            started = time.perf_counter()
            for _ in range(frames):
                mesh.send(1, payload)
            for _ in range(frames):
                if (answer := inbox.get()) is None:
                    raise P2PError("the link was lost during the measurement.")
                receiver_cpu_s.extend(CPU_TIME.unpack(answer))
            return time.perf_counter() - started

        def median(payload: bytes, frames: int = 1) -> float:
            end = time.monotonic() + CASE_S
            times: list[float] = []
            while len(times) < 3 or time.monotonic() < end:
                times.append(trip(payload, frames))
            return statistics.median(times)

        print(f"first trip, 256 KiB  {trip(bytes(256 * KIB)) * 1e3:8.2f} ms")
        for kib in (1, 64, 256):
            print(f"trip, {kib:3} KiB        {median(bytes(kib * KIB)) * 1e3:8.2f} ms")
        rate = 16 * KIB * KIB / median(bytes(KIB * KIB), frames=16)
        print(f"16 frames of 1 MiB   {rate / 1e6:8.1f} MB/s")
        cpu_s = (receiver_cpu_s[-1] - receiver_cpu_s[-33]) / 32
        print(f"receiver's CPU, 1 MiB {cpu_s * 1e3:7.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtt-ms", type=float, default=0)
    parser.add_argument("--mbit", type=float, help="with neither, the link runs over loopback")
    parser.add_argument("--busy", action="store_true", help="spin a Python thread at each end")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank is not None:
        run_rank(args.rank, args.folder, args.busy)
        return
    isolate()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        prefixes: list[list[str]] = [[], []]
        if args.rtt_ms or args.mbit:
            bits_per_s = args.mbit * 1e6 if args.mbit else None
            network = stack.enter_context(Network(2, args.rtt_ms / 1e3, bits_per_s))
            prefixes = [network.prefix(0), network.prefix(1)]
        command = [sys.executable, "-m", "p2p.bench.link", *sys.argv[1:], "--folder", folder]
        ranks = [
            subprocess.Popen([*prefix, *command, f"--rank={rank}"])
            for rank, prefix in enumerate(prefixes)
        ]
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    try:
        main()
    except P2PError as error:
        sys.exit(f"error: {error}")
