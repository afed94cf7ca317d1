"""A system's processes, each on an emulated host and on cores of its own."""

import os
import select
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from p2p.cli.bench import usage
from p2p.cli.bench.cases import Link, System
from p2p.cli.bench.driver import Assignment, Done, Failed, Order, Ready
from p2p.cli.bench.network import Network
from p2p.cli.bench.runs import Run, Workload
from p2p.errors import P2PError
from p2p.node.process import Child

_REPLIES = msgspec.json.Decoder(Ready | Done | Failed)


def cores_of(system: System, available: list[int]) -> list[tuple[int, ...]]:
    """Each stage's cores. Every system's first stage gets the same ones."""
    if system.emulation is not None:
        return [tuple(available)] * system.stages  # they sleep through their steps
    return [
        tuple(available[(stage * system.cores + n) % len(available)] for n in range(system.cores))
        for stage in range(system.stages)
    ]


class Running:
    """Starts at once, and is ready once `wait_until_ready` returns. `close` leaves no process."""

    def __init__(
        self, system: System, link: Link, cut: tuple[int, ...] | None, log_file: Path
    ) -> None:
        self.system, self.link, self._log_file = system, link, log_file
        self.cut: tuple[int, ...] = ()
        self._hosts: list[Child] = []
        self._families: list[list[psutil.Process]] = []
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2p-bench-")))
            # Leaving the network kills all that runs on it.
            self._network = stack.enter_context(Network(system.stages, **_shape(link)))
            for host, cores in enumerate(cores_of(system, sorted(os.sched_getaffinity(0)))):
                self._start(host, cores, cut, folder)
                stack.push(self._hosts[-1])
            self.close = stack.pop_all().close

    def _start(
        self, host: int, cores: tuple[int, ...], cut: tuple[int, ...] | None, folder: Path
    ) -> None:
        system, network = self.system, self._network
        settings = system.settings.model_dump(mode="json", exclude_defaults=True)
        # Variables left from a run between machines must not steer this one.
        settings |= dict.fromkeys(("iroh_peer_id", "iroh_seed", "key_file", "stages"))
        settings |= {"rank": host, "world_size": system.stages, "layers": cut, "iroh_port": 0}
        settings |= {"rendezvous": str(folder / "meeting"), "iroh_relay": "off"}
        addresses = [network.address(each) for each in range(system.stages)]
        assignment = Assignment(
            system.kind, settings, cores, system.emulation, addresses, os.getpid()
        )
        variables = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "TMPDIR": str(folder)}
        variables["OMP_NUM_THREADS"] = str(system.cores)
        with self._log_file.open("ab") as log:
            process = Child.run(
                f"its process on host {host}",
                [*network.prefix(host), *system.driver],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=os.environ | variables,
            )
        self._hosts.append(process)
        self._tell(host, assignment)

    def wait_until_ready(self, timeout_s: float) -> None:
        ready = self._hear(timeout_s)
        assert isinstance(ready, Ready)
        self.cut = ready.cut
        self._families = [usage.family(host.pid) for host in self._hosts]
        self._rest()

    def reshape(self, link: Link) -> None:
        self._network.reshape(**_shape(link))
        self.link = link

    def run(self, workload: Workload, depth: int | None, timeout_s: float) -> Run:
        for family in self._families:
            for process in family:
                usage.forget_peak(process.pid)
        try:
            before = [usage.wire_bytes(host.pid) for host in self._hosts]
            self._signal(signal.SIGCONT)
            self._tell(0, Order(workload, depth))
            done = self._hear(timeout_s)
            assert isinstance(done, Done)
            self._rest()
            sent = [usage.wire_bytes(h.pid) - n for h, n in zip(self._hosts, before, strict=True)]
            peaks = list(map(usage.peak_bytes, self._families))
            held = [sum(usage.kv_and_weight_bytes(p.pid) for p in f) for f in self._families]
        except (OSError, IndexError):
            raise P2PError("one of its processes has ended.") from None
        return replace(
            done.run,
            wire_bytes=sent if len(sent) > 1 else [],
            peak_bytes=peaks,
            peak_outside_kv_bytes=[peak - kv for peak, kv in zip(peaks, held, strict=True)],
        )

    def cpu_s(self) -> float:
        return sum(map(usage.cpu_s, self._families))

    def _rest(self) -> None:
        # vLLM's workers spin while they wait. A ring sleeps, and must answer its heartbeats.
        if self.system.kind == "stock":
            self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for host in self._hosts:
            host.signal(number)

    def _tell(self, host: int, message: Assignment | Order) -> None:
        with suppress(BrokenPipeError):  # `_hear` finds out why
            self._hosts[host].stdin.write(msgspec.json.encode(message) + b"\n")

    def _hear(self, timeout_s: float) -> Ready | Done:
        pipes = [host.stdout for host in self._hosts]
        speaking = select.select(pipes, [], [], timeout_s)[0]
        if not speaking:
            raise P2PError(f"it gave no answer in {timeout_s:g} s. Raise --timeout if it is slow.")
        host = pipes.index(speaking[0])
        if not (line := pipes[host].readline()):
            raise P2PError(f"{self._hosts[host].stop(1)} See {self._log_file}.")
        reply = _REPLIES.decode(line)
        if isinstance(reply, Failed):
            raise P2PError(reply.reason)
        return reply


def _shape(link: Link) -> dict:
    return {
        "rtt_s": link.rtt_ms / 1e3,
        "bits_per_s": link.mbit_s and link.mbit_s * 1e6,
        "jitter_s": link.jitter_ms / 1e3,
        "loss": link.loss_percent / 100,
    }
