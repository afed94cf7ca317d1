"""Measures links on the emulated network: `python -m benchmarks.link`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks import others
from p2p.cli.bench.forwarder import address
from p2p.cli.bench.network import Network
from p2p.errors import P2PError

SETTLE_S = 2.5
BULK_S = 2.5
LOSSY_BULK_S = 6
FLOW_S = 4
FLOW_GAP_S = 0.012
UNCAPPED_BITS_PER_S = 8e9  # only to size the frames under way
CASES = ("lone", "flow", "bulk", "idle")
_HOST = *others.PYTHON, "benchmarks.link_host"


@dataclass(frozen=True)
class BulkRates:
    """Bytes a second, in each run."""

    link: list[float]
    tcp: list[float]


class Ring:
    """Processes that pass frames on and do nothing else."""

    def __init__(self, network: Network, first: subprocess.Popen[str]) -> None:
        self._network, self._first = network, first

    def ask(self, *order: object) -> Any:
        assert self._first.stdin and self._first.stdout
        print(json.dumps(order), file=self._first.stdin, flush=True)
        if not (answer := self._first.stdout.readline()):
            raise P2PError("a host of the link benchmark stopped. Its error is above.")
        return json.loads(answer)

    def bulk(self, rtt_s: float, bits_per_s: float, rounds: int) -> BulkRates:
        """A first round warms up."""
        size, most = _frames(rtt_s, bits_per_s)
        rates = BulkRates([], [])
        for _ in range(1 + rounds):
            rates.link.append(self.ask("bulk", size, most, BULK_S))
            rates.tcp.append(self.ask("tcp", size, most, BULK_S, self._network.address(1)))
        return BulkRates(rates.link[1:], rates.tcp[1:])


def _frames(rtt_s: float, bits_per_s: float) -> tuple[int, int]:
    """Their size, for 8 ms each; and how many make three round trips' worth."""
    size = int(min(max(bits_per_s / 8 * 0.008, 16e3), 1e6))
    return size, 8 + int(3 * rtt_s * bits_per_s / 8 / size)


@contextmanager
def _running_ring(
    stages: int, busy: bool = False, program: Sequence[str] = _HOST, **shape: Any
) -> Iterator[Ring]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        processes = stack.enter_context(ExitStack())
        network = stack.enter_context(Network(stages, **shape))
        hosts = []
        for rank in range(stages):
            arguments = json.dumps([rank, stages, folder, busy])
            host = subprocess.Popen(
                [*network.prefix(rank), *program, arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            hosts.append(processes.enter_context(host))
        ring = Ring(network, hosts[0])
        ring.ask("status")
        time.sleep(SETTLE_S)
        yield ring


def bulk_against_tcp(rtt_s: float, bits_per_s: float, rounds: int) -> BulkRates:
    """A link's rate and one plain TCP connection's, in turns, between the same two hosts."""
    with _running_ring(2, rtt_s=rtt_s, bits_per_s=bits_per_s) as ring:
        return ring.bulk(rtt_s, bits_per_s, rounds)


def lossy_rates(rtt_s: float, bits_per_s: float, loss: float, rounds: int) -> list[float]:
    with _running_ring(2, rtt_s=rtt_s, bits_per_s=bits_per_s, loss=loss) as ring:
        frames = _frames(rtt_s, bits_per_s)
        return [ring.ask("bulk", *frames, LOSSY_BULK_S) for _ in range(1 + rounds)][1:]


def rates_beside_tcp(
    rtt_s: float, bits_per_s: float, loss: float, rounds: int
) -> list[list[float]]:
    with _running_ring(2, rtt_s=rtt_s, bits_per_s=bits_per_s, loss=loss) as ring:
        order = "beside_tcp", *_frames(rtt_s, bits_per_s), LOSSY_BULK_S, address(1)
        return [ring.ask(*order) for _ in range(1 + rounds)][1:]


def rates_against_before(rounds: int) -> list[tuple[float, float]]:
    """With no delay and no cap."""
    theirs = *others.python_of(others.BEFORE), "p2p.bench.link_host"
    with _running_ring(2) as now, _running_ring(2, program=theirs) as before:
        order = "bulk", *_frames(0, UNCAPPED_BITS_PER_S), BULK_S
        return [(now.ask(*order), before.ask(*order)) for _ in range(1 + rounds)][1:]


def _cpu_s() -> list[float]:
    """Of the forwarder, and of all hosts."""
    children = sorted(psutil.Process().children(), key=lambda child: child.create_time())
    rig, *hosts = (sum(child.cpu_times()[:2]) for child in children)
    return [rig, sum(hosts)]


def _measure(ring: Ring, args: argparse.Namespace) -> None:
    bits_per_s = args.mbit * 1e6 if args.mbit else None
    hops = args.stages - 1

    def report(case: str, kb: int, delays_s: list[float], more: str = "") -> None:
        wire_s = args.rtt_ms / 2e3 + (kb * 8e3 / bits_per_s if bits_per_s else 0)
        added = sorted((delay / hops - wire_s) * 1e3 for delay in delays_s)
        print(
            f"{case:<12}{kb:5} KB {statistics.median(added):8.2f} {statistics.mean(added):8.2f} "
            f"{added[-1]:8.2f}  {more}",
            flush=True,
        )

    print(f"{'ms added a hop':<20} {'median':>8} {'mean':>8} {'most':>8}")
    for case in args.cases:
        if case == "lone":
            for kb in args.kb or (1, 20, 300):
                report(case, kb, ring.ask("lone", kb * 1000, args.frames))
        elif case == "idle":
            for seconds in (1, 10, 60):
                time.sleep(seconds)
                for kb in args.kb or (20, 300):
                    report(f"idle {seconds} s", kb, ring.ask("lone", kb * 1000, 1))
        elif case == "flow":
            for kb in args.kb or (300, 1300):
                count, before = int(FLOW_S / FLOW_GAP_S), _cpu_s()
                delays_s = ring.ask("flow", kb * 1000, count, FLOW_GAP_S)
                rig, hosts = ((b - a) / FLOW_S for a, b in zip(before, _cpu_s(), strict=True))
                report("flow, start", kb, delays_s[: count // 2])
                report("flow", kb, delays_s[count // 2 :], f"cores: {hosts:.2f}, rig {rig:.2f}")
        else:
            rates = ring.bulk(args.rtt_ms / 1e3, bits_per_s or UNCAPPED_BITS_PER_S, rounds=3)
            for name, runs in (("link", rates.link), ("TCP", rates.tcp)):
                print(f"bulk, {name:<5}", *(f"{rate / 1e6:7.1f}" for rate in runs), "MB/s")
    print(f"congestion windows: {ring.ask('status')['window_bytes'] / 1e6:.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtt-ms", type=float, default=0)
    parser.add_argument("--mbit", type=float, help="no cap by default")
    parser.add_argument("--jitter-ms", type=float, default=0)
    parser.add_argument("--loss", type=float, default=0, help="of each packet, from 0 to 1")
    parser.add_argument("--stages", type=int, choices=range(2, 9), default=2)
    parser.add_argument("--busy", action="store_true", help="spin a Python thread on each host")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["lone", "bulk"])
    parser.add_argument("--kb", nargs="+", type=int, help="the sizes of frames")
    parser.add_argument("--frames", type=int, default=20, help="how many lone frames of each size")
    args = parser.parse_args()
    if min(args.frames, *(args.kb or [1])) < 1:
        parser.error("give --frames and --kb of 1 or more")
    with _running_ring(
        args.stages,
        args.busy,
        rtt_s=args.rtt_ms / 1e3,
        bits_per_s=args.mbit * 1e6 if args.mbit else None,
        jitter_s=args.jitter_ms / 1e3,
        loss=args.loss,
    ) as ring:
        _measure(ring, args)


if __name__ == "__main__":
    try:
        main()
    except P2PError as error:
        sys.exit(f"error: {error}")
