"""The rate that no ring of emulated GPUs could pass. It uses set values, and nothing measured."""

import math

from p2p.cli.bench.cases import Case

_BYTES_A_VALUE = 2


def least_times_s(case: Case, prompt_tokens: int) -> dict[str, float]:
    """How long a run must take, by each of its limits. `prompt_tokens` is of all requests."""
    system, link, workload = case.system, case.link, case.workload
    budget = system.settings.engine_options["max_num_batched_tokens"]
    assert system.emulation and link
    step_s = system.emulation.step_s
    send_s = system.emulation.width * _BYTES_A_VALUE * 8 / ((link.mbit_s or math.inf) * 1e6)
    trip_s = system.stages * (step_s + link.rtt_ms / 2e3)
    # An answer's last token is never fed back.
    fed = prompt_tokens + workload.requests * (workload.tokens - 1)
    return {
        # Some prompt is the last to cross the first link, and its tokens need a trip each.
        "latency": prompt_tokens * send_s + workload.tokens * trip_s,
        "bandwidth": fed * send_s,
        "the slowest stage": math.ceil(fed / budget) * step_s,
    }


def bound(case: Case, prompt_tokens: int) -> tuple[float, str]:
    """Generated tokens per second, and the limit that sets it."""
    limit, least_s = max(least_times_s(case, prompt_tokens).items(), key=lambda pair: pair[1])
    return case.workload.requests * case.workload.tokens / least_s, limit
