"""A rank of a speculating ring, whose draft lengths are set by each job and not by timing.

drafting.py PLAN RESULTS RANK
"""

import json
import random
import sys
from pathlib import Path

from p2p.data.prompts import read_requests
from p2p.engine import launch
from p2p.planning.drafting import DraftLengths
from p2p.settings import Settings


def run(generator, prompts, lengths):
    """Each length is drawn from `lengths`, and holds for a few steps."""
    rng, upcoming, cached = random.Random(0), [], []

    def next_length(_self, _level):
        if not upcoming:
            upcoming.extend([rng.choice(lengths)] * rng.randint(1, 8))
        return upcoming.pop()

    def sample_tokens(grammar, non_block=False):
        new = generator.executor._scheduled.scheduled_new_reqs
        cached.extend(request.num_computed_tokens for request in new)
        return type(generator.executor).sample_tokens(generator.executor, grammar, non_block)

    DraftLengths.at = next_length
    generator.executor.sample_tokens = sample_tokens
    before = (*generator.draft_tokens, generator.executor.preemptions)
    requests = read_requests(prompts, chat=False)
    answers = {}
    for answer in generator.generate(requests, {"temperature": 0}):
        assert answer.error is None, answer.error
        answers[requests[answer.position].id] = [
            {"token_ids": each.token_ids, "text": each.text, "logprobs": each.logprobs}
            for each in sorted(answer.completions, key=lambda each: each.index)
        ]
    after = (*generator.draft_tokens, generator.executor.preemptions)
    names = ("drafted", "accepted", "preemptions")
    counts = {n: b - a for n, a, b in zip(names, before, after, strict=True)}
    return {"answers": answers, "cached": cached} | counts


def main(plan_file, results_file, number):
    plan = json.loads(Path(plan_file).read_text())
    settings = Settings(**plan["settings"], rank=int(number))
    if settings.rank > 0:
        launch.follow(settings)
        return
    with launch.lead(launch.generator, settings) as started:
        results = {name: run(started, **job) for name, job in plan["jobs"].items()}
    Path(results_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
