"""This checkout against another, in interleaved rounds: python -m benchmarks.against FOLDER

Run `uv sync` in FOLDER first. Each side runs its own code on its own vLLM.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from benchmarks import others, targets
from p2p import logs
from p2p.cli.bench import systems
from p2p.cli.bench.cases import Case, Emulation, Measured, System
from p2p.cli.bench.lab import Lab
from p2p.cli.bench.running import Running
from p2p.cli.bench.runs import Spread, Workload
from p2p.errors import P2PError
from p2p.settings import Settings

_TIMEOUT_S = 900
PARTS = ("many", "one", "emulated", "start")

Pair = tuple[System, System]  # ours, and theirs


def _pair(ours: System, folder: Path) -> Pair:
    driver = next(folder.glob("p2p/**/bench/driver.py"), None)
    if driver is None or not (folder / ".venv/bin/python").exists():
        raise P2PError(f"{folder} is not a checkout in which `uv sync` has run.")
    module = ".".join(driver.relative_to(folder).with_suffix("").parts)
    return ours, replace(ours, name="the other", driver=(*others.python_of(folder), module))


def _show(title: str, unit: str, ours: Iterable[float], theirs: Iterable[float]) -> None:
    ours, theirs = list(ours), list(theirs)
    ratio = Spread.of(one / other for one, other in zip(ours, theirs, strict=True))
    print(
        f"| {title} | {ratio.median:.2f} ({ratio.least:.2f} to {ratio.most:.2f}) "
        f"| {Spread.of(ours).median:,.1f} against {Spread.of(theirs).median:,.1f} {unit} |",
        flush=True,
    )


def _speed(pair: Pair, cases: list[Case], rounds: int, log_file: Path) -> None:
    results = [Measured(replace(case, system=system)) for case in cases for system in pair]
    with Lab(rounds, _TIMEOUT_S, log_file) as lab:
        lab.measure(results)
    for ours, theirs in zip(results[::2], results[1::2], strict=True):
        if error := ours.error or theirs.error:
            raise P2PError(error)
        rates = ([run.tokens_per_s for run in each.runs] for each in (ours, theirs))
        _show(str(ours.case), "tokens/s", *rates)


def _start_and_fill(system: System, log_file: Path) -> tuple[float, float]:
    """Seconds until it is ready, and its peak in MB under 256 requests."""
    started = time.monotonic()
    running = Running(system, targets.NEAR, None, log_file)
    try:
        running.wait_until_ready(_TIMEOUT_S)
        ready_s = time.monotonic() - started
        return ready_s, sum(running.run(targets.MANY, None, _TIMEOUT_S).peak_bytes) / 1e6
    finally:
        running.close()


def compare(folder: Path, parts: list[str], rounds: int, log_file: Path) -> None:
    settings = systems.on_this_machine(Settings(), targets.MANY.requests)
    pair = _pair(systems.ring(settings), folder)
    for part, load in (("many", targets.MANY), ("one", targets.ONE)):
        if part in parts:
            cases = [Case(pair[0], load, link) for link in (targets.NEAR, targets.FAR)]
            _speed(pair, cases, rounds, log_file)
    if "emulated" in parts:
        wide = settings.model_copy(update={"max_num_seqs": 1024})
        load = Workload("short", 1024, targets.EMULATED_TOKENS)
        for stages in (2, 4):
            ring = systems.ring(wide, stages, emulation=Emulation(targets.EMULATED_STEP_S))
            _speed(_pair(ring, folder), [Case(ring, load, targets.FAR_AND_WIDE)], rounds, log_file)
    if "start" in parts:
        # The first round fills the caches.
        runs = [[_start_and_fill(system, log_file) for system in pair] for _ in range(rounds + 1)]
        for column, (title, unit) in enumerate((("start-up", "s"), ("memory", "MB"))):
            _show(title, unit, *([run[side][column] for run in runs[1:]] for side in (0, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    logs.configure()
    log_file = Path(tempfile.mkdtemp(prefix="p2p-bench-")) / "processes.log"
    try:
        compare(args.folder.absolute(), args.parts, args.rounds, log_file)
    except P2PError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
