"""Cases and runs with chosen figures."""

from p2p.cli.bench.cases import Case, Link, Measured, System
from p2p.cli.bench.runs import Run, Workload
from p2p.settings import Settings

RING = System("ring", Settings(), stages=2)
ALONE = System("alone", Settings())
NEAR, FAR = (Case(RING, Workload(), Link(rtt_ms, 100)) for rtt_ms in (0, 100))


def run(tokens_per_s=100.0, **changes):
    values = {
        "requests": 10,
        "prompt_tokens": 210,
        "tokens": 800,
        "trips": 800,
        "elapsed_s": 800 / tokens_per_s,
        "first_token_s": 0.25,
        "token_s": 0.02,
        "token_p99_s": 0.05,
        "cpu_s": 1.0,
    }
    return Run(**values | changes)


def measured(case, *rates, **changes):
    return Measured(case, [run(rate, **changes) for rate in rates])
