"""`p2p estimate`: whether a model fits some devices, where to cut it, and how fast it would run."""

import argparse
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

from p2p.cli.estimate import report
from p2p.cli.estimate.probe import probe_cpu
from p2p.cli.estimate.reading import read_model
from p2p.cli.shard import layer_counts
from p2p.errors import P2PError
from p2p.planning.devices import PRESETS, Device, parse_gpus
from p2p.planning.placement import MAX_STAGES, Deployment, as_a_pool, best_estimate, estimate
from p2p.planning.throughput import Link, Load

_MAX_COUNT = 10**8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _within(int, 1, _MAX_COUNT)
    add = parser.add_argument
    add("--model", required=True, metavar="M", help="a Hub name, a folder or a config.json")
    add("--revision", metavar="REV", help="a branch, tag or commit of a Hub model")
    add("--cache-dir", type=Path, metavar="DIR", help="the download cache (default: $CACHE_DIR)")
    add("--json", action="store_true", help="print JSON")

    add = parser.add_argument_group("stages").add_argument
    add(
        "--devices",
        required=True,
        metavar="D,D,...",
        help=f"one for each stage: {', '.join(PRESETS)}; GIB:GB_PER_S:TFLOPS, as in 16:450:60; "
        "4xh100 for several GPUs; or cpu, which measures this machine",
    )
    add("--stages", type=count, metavar="N", help="so many stages of one kind of device")
    add("--threads", type=_within(int, 1, 1024), default=1, metavar="N", help="of each cpu stage")
    add("--layers", type=layer_counts, metavar="A,B,...", help="this cut, instead of the best")
    add("--pool", action="store_true", help="use only those devices that a pool would")

    add = parser.add_argument_group("each link").add_argument
    add("--rtt", type=_within(float, 0, 1e5), default=0, metavar="MS", help="default: 0")
    add("--bandwidth", type=_within(float, 0, 1e8), metavar="MBIT", help="default: 0, no cap")
    add("--activations", choices=["exact", "int8"], default="exact")

    add = parser.add_argument_group("load").add_argument
    add("--requests", type=count, default=256, metavar="N", help="default: 256")
    add("--prompt-tokens", type=count, default=256, metavar="N", help="default: 256")
    add("--tokens", type=count, default=256, metavar="N", help="of each answer (default: 256)")
    add("--max-num-seqs", type=count, metavar="N", help="most at once (default: all that fit)")


def run(args: argparse.Namespace) -> None:
    model = read_model(args.model, args.revision, args.cache_dir)
    deployment = Deployment(
        model,
        _devices(args),
        Link(args.rtt / 1e3, args.bandwidth * 1e6 if args.bandwidth else math.inf),
        Load(args.requests, args.prompt_tokens, args.tokens),
        args.activations == "int8",
        args.max_num_seqs,
    )
    split, spares = args.layers, list[Device]()
    if args.pool:
        if split:
            raise P2PError("a pool makes its own cut. Leave out --layers, or --pool.")
        deployment, split, spares = as_a_pool(deployment)
    found = estimate(deployment, split) if split else best_estimate(deployment)
    if args.json:
        values = report.as_values(deployment, found) | {"spares": [each.name for each in spares]}
        print(json.dumps(values, indent=2))
    else:
        print(report.as_text(deployment, found))
        if spares:
            print(f"Spares, which would not make it faster: {', '.join(d.name for d in spares)}")


def _devices(args: argparse.Namespace) -> list[Device]:
    names = [name.strip().lower() for name in args.devices.split(",")]
    stages = args.stages or (len(args.layers) if args.layers and len(names) == 1 else len(names))
    if len(names) not in (1, stages):
        raise P2PError(f"--stages is {stages}, but --devices names {len(names)}. Drop --stages.")
    if stages > MAX_STAGES:
        raise P2PError(f"the estimate covers up to {MAX_STAGES} stages, not {stages}.")
    names *= stages // len(names)
    known = {name: parse_gpus(name) for name in names if name != "cpu"}
    if "cpu" in names:
        known["cpu"] = probe_cpu(args.threads, names.count("cpu"))
    return [known[name] for name in names]


def _within(kind: type, low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        pattern = r"[0-9]{1,12}" + (r"(\.[0-9]{1,12})?" if kind is float else "")
        if not re.fullmatch(pattern, text.strip()) or not low <= kind(text) <= high:
            noun = "a number" if kind is float else "a whole number"
            raise argparse.ArgumentTypeError(
                f"expected {noun} from {low:g} to {high:,.0f}, with no unit, not {text[:40]!r}"
            )
        return kind(text)

    return parse
