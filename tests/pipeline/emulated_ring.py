"""Runs a ring of two emulated stages, and prints what its steps were like."""

import json
import os
import sys

from p2p.cli.bench.cases import Emulation
from p2p.data.prompts import requests_from_texts
from p2p.engine import environment, launch
from p2p.settings import Settings

WIDTH = 64


def watch(generator, texts, tokens, depth=None):
    ring, steps = generator.executor, []
    ring.pacer.fixed_depth = depth
    run, sent_before = ring.ring.send, ring.meter.sent_bytes[0]

    def noting_run(stage, step):
        if getattr(step, "num_tokens", None):
            size = sum(step.num_tokens.values())
            ahead = {"steps": ring.steps_in_flight, "prompt": ring.prompt_tokens_in_flight}
            steps.append({"tokens": size, "requests": len(step.num_tokens), "ahead": ahead})
        run(stage, step)

    ring.ring.send = noting_run
    generator.engine.reset_prefix_cache()
    sampling = {"max_tokens": tokens, "ignore_eos": True}
    answers = list(generator.generate(requests_from_texts(texts), sampling))
    ring.ring.send = run
    return {
        "steps": steps,
        "lengths": [len(answer.completions[0].token_ids) for answer in answers],
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
        "sent_bytes": ring.meter.sent_bytes[0] - sent_before,
    }


def main(model):
    environment.prepare(0, (1,), None)
    from benchmarks import emulated

    emulated.install(Emulation(0.005, WIDTH))
    sizes = {"max_num_seqs": 1024, "max_num_batched_tokens": 1024}
    settings = Settings(model=model, stages=2, **sizes)
    short = [f"{number} and" for number in range(1024)]
    long = [f"{number}" + " and" * 7000 for number in range(2)]
    with launch.lead(launch.generator, settings) as engine:
        runs = {
            "paced": watch(engine, short, 6),
            "fixed": watch(engine, short[:120], 12, depth=6),
            "lockstep": watch(engine, short[:120], 3, depth=1),
            "long": watch(engine, long, 1, depth=48),
        }
        print(json.dumps(runs | {"meter": vars(engine.executor.meter)}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
