"""How soon a ring notices a loss, and that it imagines none: python -m benchmarks.losses"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import soak
from p2p.cli.bench import usage
from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.cli.bench.runs import Spread
from p2p.errors import P2PError
from p2p.settings import DEFAULT_MODEL

HEALTHY = {"rtt_s": 0.1, "jitter_s": 0.005, "loss": 0.0}
SLOW = {"rtt_s": 0.6, "jitter_s": 0.1, "loss": 0.05, "bits_per_s": 1e6}


def _kill_worker(served: soak.Served, rank: int) -> None:
    family = usage.family(served.stages[rank].process.pid)
    [worker] = (process for process in family if process.name() == f"p2p-worker-{rank}")
    worker.kill()


def _time(served: soak.Served, title: str, rounds: int, fault: Callable[[], object]) -> None:
    noticed_s, paused_s = [], []
    for _ in range(rounds):
        time.sleep(5)
        losses, at = served.stages[0].losses, time.monotonic()
        before = len(losses)
        fault()
        soak.wait(lambda: len(losses) > before, "the loss to be noticed")  # noqa: B023
        noticed_s.append(losses[before] - at)
        drained = losses[before] + 0.5  # by when the tokens from before have reached the clients
        paused_s.append(drained - at + served.clients.first_token_after(drained))
    spreads = (Spread.of(noticed_s), Spread.of(paused_s))
    cells = (f"{each.median:.2f} s ({each.least:.2f} to {each.most:.2f})" for each in spreads)
    print("", title, *cells, "", sep=" | ", flush=True)


def measure(model: Path, rounds: int, slow_s: float) -> bool:
    with soak.serving(model, **HEALTHY) as served:
        # A worker is started again three times an hour at most.
        for rank in (0, 1):
            fault = partial(_kill_worker, served, rank)
            _time(served, f"rank {rank}'s worker is killed", min(rounds, 3), fault)
        _time(served, "rank 2's node is killed", rounds, partial(served.replace, 2))
        before = sum(len(stage.losses) for stage in served.stages)
        served.network.reshape(**SLOW)
        time.sleep(slow_s)
        false = sum(len(stage.losses) for stage in served.stages) - before
        served.network.reshape(**HEALTHY, bits_per_s=None)
    clients = served.clients
    print(f"{false} losses in {slow_s:g} s on the slow link")
    changed = clients.answered.count(False)
    print(f"{len(clients.answered)} requests: {len(clients.lost)} lost, {changed} changed")
    return not (false or changed or clients.lost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slow-seconds", type=float, default=180)
    args = parser.parse_args()
    try:
        model = fetch_model(DEFAULT_MODEL)
        isolate()
        if not measure(model, args.rounds, args.slow_seconds):
            raise P2PError("a target was missed.")
    except P2PError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
