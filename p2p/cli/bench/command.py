"""`p2p bench`: time pipelines between emulated hosts beside their baselines, or a real ring."""

import argparse
import itertools
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from p2p import logs
from p2p.cli import flags
from p2p.cli.bench import checkout, systems
from p2p.cli.bench.cases import Emulation, Link, Measured, System
from p2p.cli.bench.lab import Lab, interleave
from p2p.cli.bench.measure import cut_in_use, measure
from p2p.cli.bench.report import Report
from p2p.cli.bench.runs import MAX_REQUESTS, Prompts, Workload
from p2p.engine import launch
from p2p.errors import P2PError
from p2p.settings import Settings, variable

log = logging.getLogger(__name__)

MAX_CASES = 200
_LINK_FLAGS = ("rtt", "bandwidth", "jitter", "loss")
_EMULATION_FLAGS = (*_LINK_FLAGS, "emulate_gpus", "cores")
_LOAD_FLAGS = ("prompts", "requests", "tokens", "baselines")
_TOKENS = {"short": 32, "long": 1, "chat": 96, "edit": 160}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "Lists are comma-separated, and every combination runs."
    add = parser.add_argument_group("emulated link", about).add_argument
    add("--rtt", metavar="MS", type=_each(0, 5000), help="round trips (default: 0,100)")
    bandwidth = "each host's uplink, in Mbit/s; 0 is no limit (default: 100)"
    add("--bandwidth", metavar="MBIT", type=_each(0, 100_000), help=bandwidth)
    add("--jitter", metavar="MS", type=_each(0, 1000), help="the most that a packet is late")
    add("--loss", metavar="PERCENT", type=_each(0, 50), help="of the packets, in each direction")

    add = parser.add_argument_group("benchmark").add_argument
    add("--prompts", choices=MAX_REQUESTS, help="the kind of request (default: short)")
    requests = "sent at once; may be a list (default: 256 short ones, or 1 of another kind)"
    add("--requests", metavar="N", type=_each(1, MAX_REQUESTS["short"], int), help=requests)
    add("--tokens", metavar="N", type=_one(1, 32768, int), help="of each answer (short: 32)")
    baselines = f"none, or some of {','.join(systems.BASELINES)} (default: all that apply)"
    add("--baselines", metavar="NAMES", help=baselines)
    add("--rounds", metavar="N", type=_one(1, 100, int), default=3, help="runs of each case (3)")
    add("--cores", metavar="N", type=_one(1, 1024, int), help="for each stage (default: 1)")
    emulate = "replace the model by a stand-in that takes this long a step and is 5,120 wide"
    add("--emulate-gpus", metavar="MS", type=_one(1, 1000), help=emulate)
    add(
        "--targets",
        metavar="NAME",
        nargs="*",
        help="measure the project's targets, or those named (in a checkout)",
    )
    add("--ring", action="store_true", help="be rank 0 of a real ring, with nothing emulated")
    timeout = "for a system to start, or to finish a run (default: 900)"
    add("--timeout", metavar="SECONDS", type=_one(1, 86400), default=900, help=timeout)
    add("--output", metavar="DIR", type=Path, help="for JSON and plots (default: bench-DATE-TIME)")
    flags.add_ring_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    settings = flags.settings_from(args)
    logs.configure(settings.log_level)
    folder = args.output or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
    report = Report(folder.expanduser(), settings.model, args.rounds)
    if args.targets is not None:
        work = _targets(args, settings, report)
    elif args.ring:
        work = _real_ring(args, settings, report)
    else:
        work = _emulated(args, settings, report)

    with report.writing(), tempfile.TemporaryFile(dir=report.folder):
        pass  # better to learn now than after the runs
    try:
        work()
    finally:
        if report.outcomes or any(result.runs or result.error for result in report.results):
            _publish(report)
    failed = sum(result.error is not None for result in report.results)
    if failed or any(outcome.measured is None for outcome in report.outcomes):
        raise P2PError("not everything could be measured. The tables say why.")


def _emulated(args: argparse.Namespace, settings: Settings, report: Report) -> Callable[[], None]:
    stages = settings.stages or (len(settings.layers) if settings.layers else 2)
    if stages < 2:
        raise P2PError("--stages must be 2 or more: one process is the baseline `alone`.")
    if settings.layers and len(settings.layers) != stages:
        raise P2PError(f"--layers has {len(settings.layers)} counts, but --stages is {stages}.")
    emulation = args.emulate_gpus and Emulation(args.emulate_gpus / 1e3)
    if emulation:
        checkout.need("--emulate-gpus")
    cores, available = args.cores or 1, len(os.sched_getaffinity(0))
    if cores > available:
        raise P2PError(f"--cores is {cores}, but this machine has {available}.")
    if stages * cores > available and not emulation:
        log.warning("%d stages must share %d cores, which slows them", stages, available)
    if emulation and (settings.draft_model or settings.activations == "int8"):
        raise P2PError("emulated GPUs run no model, so they cannot run a drafter or send int8.")
    is_plain = settings.speculate == "off" and settings.activations == "exact"
    apply = ["lockstep"] if emulation else list(systems.BASELINES)
    baselines = _baselines(args, [name for name in apply if name != "plain" or not is_plain])
    shapes = (args.rtt or [0, 100], args.bandwidth or [100], args.jitter or [0], args.loss or [0])
    workloads = _workloads(args)
    if (count := math.prod(map(len, shapes)) * len(workloads)) > MAX_CASES:
        raise P2PError(f"the lists make {count:,} combinations; {MAX_CASES} is the most.")
    links = [Link(rtt, mbit or None, *rest) for rtt, mbit, *rest in itertools.product(*shapes)]

    settings = systems.on_this_machine(settings, max(each.requests for each in workloads))
    ring = systems.ring(settings, stages, cores, emulation)
    report.results = list(map(Measured, systems.compare(ring, baselines, links, workloads)))

    def work() -> None:
        with _lab(args, report) as lab:
            lab.measure(report.results)

    return work


def _real_ring(args: argparse.Namespace, settings: Settings, report: Report) -> Callable[[], None]:
    _refuse(args, _EMULATION_FLAGS, "--ring emulates nothing")
    stages = settings.stages or settings.link_options.world_size
    if stages < 2:
        raise P2PError("--ring needs WORLD_SIZE and IROH_PEER_ID, as generate does, or --stages.")
    if settings.stages is None and settings.rank > 0:
        raise P2PError(f"--ring is for rank 0. On rank {settings.rank}, run `p2p generate`.")
    ring = System(systems.ring_name(settings, stages), settings, stages)
    cases = systems.compare(ring, _baselines(args, ["lockstep"]), [None], _workloads(args))
    report.results = list(map(Measured, cases))

    def work() -> None:
        with launch.lead(launch.generator, settings) as generator:
            for result in report.results:
                result.cut = cut_in_use()
            interleave(
                report.results,
                args.rounds,
                lambda case, workload: measure(generator, workload, case.depth),
            )

    return work


def _targets(args: argparse.Namespace, settings: Settings, report: Report) -> Callable[[], None]:
    why = "--targets sets its own cases"
    _refuse(args, (*_EMULATION_FLAGS, *_LOAD_FLAGS, "ring"), why)
    for name in ("model", "stages", "speculate", "draft_model", "activations", "steps_in_flight"):
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise P2PError(f"{why}. Leave out --{name.replace('_', '-')} ({variable(name)}).")
    targets = checkout.load("targets", "--targets")
    names = [name for given in args.targets for name in given.split(",")] or targets.NAMES
    targets.check_names(names)
    groups = targets.Targets(settings, args.rounds, args.timeout).groups(names)

    def work() -> None:
        with _lab(args, report) as lab:
            checkout.load("rows", "--targets").measure_rows(groups, lab, report)

    return work


def _lab(args: argparse.Namespace, report: Report) -> Lab:
    return Lab(args.rounds, args.timeout, report.folder / "processes.log")


def _workloads(args: argparse.Namespace) -> list[Workload]:
    kind: Prompts = args.prompts or "short"
    counts = args.requests or [256 if kind == "short" else 1]
    if max(counts) > (most := MAX_REQUESTS[kind]):
        raise P2PError(f"--requests can be {most} at most with --prompts {kind}: no two are alike.")
    return [Workload(kind, count, args.tokens or _TOKENS[kind]) for count in counts]


def _baselines(args: argparse.Namespace, apply: list[str]) -> list[str]:
    if args.baselines is None:
        return apply
    names = [name.strip() for name in args.baselines.lower().split(",")]
    for name in names:
        if name not in (*apply, "none"):
            raise P2PError(f"{name!r} is not a baseline here. Give none, or {', '.join(apply)}.")
    return names


def _refuse(args: argparse.Namespace, names: tuple[str, ...], why: str) -> None:
    if given := [name for name in names if getattr(args, name) not in (None, False)]:
        raise P2PError(f"{why}. Leave out --{given[0].replace('_', '-')}.")


def _publish(report: Report) -> None:
    try:
        report.save()
    finally:
        print(report.text(), end="", flush=True)
    from p2p.cli.bench import plot  # matplotlib takes a second to import

    with report.writing():
        for name in ("cases.png", "targets.png"):
            (report.folder / name).unlink(missing_ok=True)
        if results := [result for result in report.results if result.runs]:
            plot.draw_cases(results, report.folder / "cases.png")
        if report.outcomes:
            plot.draw_targets(report.outcomes, results, report.folder / "targets.png")
    log.info("the results are in %s", report.folder)


def _one(least: float, most: float, kind: type = float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(
            f"{text[:40]!r} is not {what} from {least} to {most}, with no unit"
        )

    return parse


def _each(least: float, most: float, kind: type = float) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(map(_one(least, most, kind), text.split(","))))
