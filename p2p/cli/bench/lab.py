"""Measures cases in interleaved rounds, so that a change in the machine's speed falls on all."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from p2p.cli.bench.cases import Case, Link, Measured, System
from p2p.cli.bench.running import Running
from p2p.cli.bench.runs import Run, Workload
from p2p.errors import P2PError

log = logging.getLogger(__name__)

# How long a transport takes to learn a new link. Linux's BBR trusts a short round trip for 10 s.
_SETTLE_S = 4.5
_TCP_SETTLE_S = 11
# Of a core. A stage that waits takes about half of this, for gloo's polling and its heartbeats.
_IDLE_SHARE_OF_A_STAGE = 0.035


def interleave(
    results: Sequence[Measured], rounds: int, run: Callable[[Case, Workload], Run]
) -> None:
    """A short warm-up of each case, then the rounds. A case that fails is left out from then on."""
    for turn in range(-1, rounds):
        for result in results:
            case = result.case
            if result.error is not None:
                continue
            try:
                if turn < 0:
                    at_once = case.system.settings.max_num_seqs or case.workload.requests
                    run(case, case.workload.at_most(at_once, tokens=8))
                    continue
                result.runs.append(run(case, replace(case.workload, turn=turn)))
            except P2PError as error:
                result.error = str(error)
                log.warning("%s: %s", case, error)
                continue
            rate = result.runs[-1].tokens_per_s
            log.info("round %d of %d: %s: %.1f tokens/s", turn + 1, rounds, case, rate)
            if result.runs[-1].preemptions:
                log.warning("requests were preempted: raise --engine-arg kv_cache_memory_bytes")


class Lab:
    """Starts each system when a case first needs it, and keeps it until told otherwise."""

    def __init__(self, rounds: int, timeout_s: float, log_file: Path) -> None:
        self.rounds, self.timeout_s, self._log_file = rounds, timeout_s, log_file
        self._running: dict[System, Running] = {}
        self._broken: dict[System, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.keep_only(())

    def keep_only(self, systems: Collection[System]) -> None:
        with ExitStack() as stack:
            for system in self._running.keys() - set(systems):
                stack.callback(self._running.pop(system).close)

    def measure(self, results: Sequence[Measured]) -> None:
        """Fills them in as it goes, so that an interruption loses no finished run."""
        self._broken.clear()  # a system that failed other cases starts again for these
        links: dict[System, Link] = {}
        for case in (result.case for result in results):
            for system in filter(None, (case.system.cut_of, case.system)):
                links.setdefault(system, case.link or Link())
        self._start({s: link for s, link in links.items() if s.cut_of is None})
        self._start({s: link for s, link in links.items() if s.cut_of is not None})
        for result in results:
            if running := self._running.get(result.case.system):
                result.cut = running.cut
        interleave(results, self.rounds, self._run)

    def _start(self, links: dict[System, Link]) -> None:
        new = [s for s in links if s not in self._running and s not in self._broken]
        if new:
            log.info("starting %s", "; ".join(system.name for system in new))
        for system in new:
            cut = system.settings.layers if system.stages > 1 else None
            if system.cut_of in self._running:
                cut = self._running[system.cut_of].cut
            elif system.cut_of is not None:
                self._broken[system] = "the ring whose cut it takes did not start."
                continue
            self._running[system] = Running(system, links[system], cut, self._log_file)
        for system in filter(self._running.__contains__, new):
            try:
                self._running[system].wait_until_ready(self.timeout_s)
            except P2PError as error:
                self._give_up(system, error)

    def _run(self, case: Case, workload: Workload) -> Run:
        if case.system in self._broken:
            raise P2PError(self._broken[case.system])
        running = self._running[case.system]
        idle = [other for other in self._running.values() if other is not running]
        try:
            if case.link not in (None, running.link):
                self._settle(running, case)
            before_s = {other: other.cpu_s() for other in idle}
            run = running.run(workload, case.depth, self.timeout_s)
        except P2PError as error:
            self._give_up(case.system, error)
            raise
        used_s = {other.system.name: other.cpu_s() - before_s[other] for other in idle}
        idle_s = sum(used_s.values())
        stages = sum(other.system.stages for other in idle)
        if idle_s > 0.1 + _IDLE_SHARE_OF_A_STAGE * stages * run.elapsed_s:
            most = max(used_s, key=used_s.__getitem__)
            log.warning("%s: idle systems used %.1f s of CPU, above all %s", case, idle_s, most)
        return replace(run, idle_cpu_s=idle_s)

    def _settle(self, running: Running, case: Case) -> None:
        """Change the link, and keep a little traffic on it until both ends have noticed."""
        assert case.link is not None
        is_tcp = case.system.kind == "stock" and case.link.rtt_ms > running.link.rtt_ms
        running.reshape(case.link)
        until = time.monotonic() + (_TCP_SETTLE_S if is_tcp else _SETTLE_S)
        trickle = Workload(requests=case.workload.requests).at_most(requests=32, tokens=4)
        while time.monotonic() < until:
            running.run(trickle, case.depth, self.timeout_s)

    def _give_up(self, system: System, error: P2PError) -> None:
        self._broken[system] = str(error)
        self._running.pop(system).close()
