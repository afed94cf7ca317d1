"""Runs a workload once on rank 0's engine."""

import copy
import hashlib
import operator
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from p2p.cli.bench.runs import Run, Workload, timed
from p2p.data.prompts import requests_from_texts
from p2p.engine.leader import timing
from p2p.errors import P2PError
from p2p.node.holding import adapters_of

if TYPE_CHECKING:
    from p2p.engine.leader.generator import Generator


def measure(generator: "Generator", workload: Workload, depth: int | None = None) -> Run:
    """`depth` fixes a ring's steps in flight: 1 is lockstep. Requests take adapters in turn."""
    requests = requests_from_texts(workload.texts(), chat=workload.is_chat)
    if adapters := adapters_of(generator.leader.settings):
        for number, request in enumerate(requests):
            request.extra["model"] = adapters[number % len(adapters)].name
    sampling = {"temperature": 0, "max_tokens": workload.tokens, "ignore_eos": not workload.is_chat}
    if not generator.engine.reset_prefix_cache():
        raise P2PError("vLLM would not clear its prefix cache, so runs cannot be compared.")
    if ring := generator.executor:
        ring.pacer.fixed_depth = depth
        preemptions, before = ring.preemptions, copy.deepcopy(ring.meter)

    prompt_tokens = 0
    answers: list[Sequence[int]] = [()] * len(requests)
    with timing.arrivals(generator) as arrivals:
        started, cpu_s = time.perf_counter(), time.process_time()
        for answer in generator.generate(requests, sampling):
            if answer.error is not None:
                raise P2PError(f"a request was refused: {answer.error}")
            prompt_tokens += answer.prompt_tokens
            answers[answer.position] = answer.completions[0].token_ids
        ended, cpu_s = time.perf_counter(), time.process_time() - cpu_s

    run = timed(arrivals.values(), started, ended, prompt_tokens, cpu_s)
    run = replace(run, answers=digest(answers))
    if ring is None:
        return run
    meter = ring.meter
    return replace(
        run,
        steps=meter.steps - before.steps,
        preemptions=ring.preemptions - preemptions,
        busy_s=list(map(operator.sub, meter.busy_s, before.busy_s)),
        sent_bytes=list(map(operator.sub, meter.sent_bytes, before.sent_bytes)),
        peak_bytes=list(meter.peak_bytes),
        peak_gpu_bytes=list(meter.peak_device_bytes) if any(meter.peak_device_bytes) else [],
    )


def digest(answers: Sequence[Sequence[int]]) -> str:
    return hashlib.sha256(repr([list(answer) for answer in answers]).encode()).hexdigest()[:16]


def cut_in_use() -> tuple[int, ...]:
    """The layers of each stage, once this process has started its engine."""
    cut = os.environ.get("VLLM_PP_LAYER_PARTITION", "")
    return tuple(int(layers) for layers in cut.split(",") if layers)
