"""Benchmark: a two-stage ring, against the same ring held to one step in flight.

python -m p2p.bench.lockstep
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from typing import TYPE_CHECKING

from p2p import logs
from p2p.batch.prompts import Request, requests_from_texts
from p2p.bench.isolation import isolate
from p2p.bench.models import fetch_model
from p2p.errors import P2PError
from p2p.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from p2p.engine.generator import Generator

_SUBJECTS = (
    *("Glaciers", "Honey bees", "Steam engines", "Coral reefs", "Printing presses", "Volcanoes"),
    *("Suspension bridges", "Vaccines", "Lighthouses", "Chess openings", "Monsoons", "Violins"),
    *("Satellites", "Sourdough loaves", "Roman roads", "Compilers"),
)
_TASKS = (
    "are the subject of this short lesson for children. To begin with,",
    "have a long history, and the part of it that most people get wrong is",
    "were on the agenda when the committee met on Tuesday. The minutes record that",
    "raise three questions that every new student asks. The first is",
    "appear in the opening chapter of the novel, where the narrator says",
    "are compared with their alternatives in the following report.",
    "may look very different fifty years from now, because",
    "came up at dinner, and my grandmother, who knows a good deal about them, explained that",
)


def prompts(count: int) -> list[str]:
    """All different, from the first words on, so that the prefix cache saves nothing."""
    pairs = itertools.cycle(itertools.product(_TASKS, _SUBJECTS))
    return [
        f"{n}. {subject} {task}" for n, (task, subject) in zip(range(count), pairs, strict=False)
    ]


def tokens_per_second(
    generator: "Generator", requests: list[Request], tokens: int, depth: int | None
) -> float:
    assert generator.ring is not None
    generator.ring.pacer.fixed_depth = depth
    generator.engine.reset_prefix_cache()
    sampling = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    started = time.perf_counter()
    answers = list(generator.generate(requests, sampling))
    elapsed_s = time.perf_counter() - started
    return sum(len(answer.completions[0].token_ids) for answer in answers) / elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub name")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=32, help="generated for each request")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise P2PError("this benchmark needs two cores.")
    settings = Settings(model=str(fetch_model(args.model)), dtype="bfloat16")
    isolate()
    os.sched_setaffinity(0, cores)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logs.configure(rank=0)
    # Imported once isolated, since these may start threads.
    from p2p.pipeline.local import lead_locally

    requests = requests_from_texts(prompts(args.requests))
    modes = {"lockstep": 1, "in flight": None}
    rates: dict[str, list[float]] = {name: [] for name in modes}
    with lead_locally(settings, 2) as generator:
        for _ in range(1 + args.rounds):
            for name, depth in modes.items():
                rates[name].append(tokens_per_second(generator, requests, args.tokens, depth))

    print(f"{args.model}, bfloat16, 2 stages on a core each")
    print(f"{args.requests} requests of {args.tokens} tokens; generated tokens/s, prefill included")
    medians = {}
    for name, (_warm_up, *measured) in rates.items():
        medians[name] = statistics.median(measured)
        print(f"{name:>10}: {medians[name]:7.1f}  ({min(measured):.1f} to {max(measured):.1f})")
    print(f"     ratio: {medians['in flight'] / medians['lockstep']:7.2f}")


if __name__ == "__main__":
    try:
        main()
    except P2PError as error:
        sys.exit(f"error: {error}")
