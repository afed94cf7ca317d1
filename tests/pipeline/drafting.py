"""A rank of a speculating ring, whose draft lengths are set by each job and not by timing.

drafting.py PLAN RESULTS RANK
"""

import json
import random
import sys
from collections import Counter
from pathlib import Path

from p2p.data.prompts import read_requests
from p2p.engine import launch
from p2p.planning.drafting import DraftLengths
from p2p.planning.overlap import Overlap, WindowCosts
from p2p.settings import Settings

SEND = Overlap.send


def overlap_at_random(rng, room, windows):
    """As if the ring were far, with room at the share `room` of the times that it is asked.

    Wrong branches are added, and taken for likely, so that they write over true tokens' KV.
    """
    costs = [1 + n / 1000 for n in range(33)], [1e-3] * 33
    WindowCosts.of = lambda _ring, longest: WindowCosts(*(each[: longest + 1] for each in costs))
    WindowCosts.have_room_for = lambda _self, _requests: rng.random() < room

    def send(tree, window, *arguments):
        path = window.leaf.since(max(window.start, tree.root.position))
        if path and rng.random() < 0.5:
            for node in rng.choice(path).down(rng.choices([70, 80, 90], k=3)).since(0)[-3:]:
                node.chance = node.chance or 0.4
        is_branch = window.start <= tree.held.position and not tree.is_stalled
        windows.update(all=1, overlapped=bool(tree.in_flight), branches=is_branch)
        return SEND(tree, window, *arguments)

    Overlap.send = send


def run(generator, prompts, lengths, room=0, looks_up=False, at_once=3):
    """Each length is drawn from `lengths`, and holds for a few steps."""
    rng, upcoming, cached, windows = random.Random(0), [], [], Counter()
    overlap_at_random(rng, room, windows)
    scheduler = generator.engine.engine_core.engine_core.scheduler
    scheduler._priced = None
    if not scheduler._looks_up:  # beside a model
        scheduler._shortest_match = 2 if looks_up else 99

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
    waves = range(0, len(requests), at_once) if room else [0]
    for wave in (requests[first : first + at_once if room else None] for first in waves):
        for answer in generator.generate(wave, {"temperature": 0}):
            assert answer.error is None, answer.error
            answers[wave[answer.position].id] = [
                {"token_ids": each.token_ids, "text": each.text, "logprobs": each.logprobs}
                for each in sorted(answer.completions, key=lambda each: each.index)
            ]
    after = (*generator.draft_tokens, generator.executor.preemptions)
    names = ("drafted", "accepted", "preemptions")
    counts = {n: b - a for n, a, b in zip(names, before, after, strict=True)}
    return {"answers": answers, "cached": cached, "windows": windows} | counts


def main(plan_file, results_file, number):
    plan = json.loads(Path(plan_file).read_text())
    settings = Settings(**plan["settings"], rank=int(number))
    if settings.rank > 0:
        launch.follow(settings)
        return
    with launch.lead(launch.generator, settings) as started:
        results = {name: run(started, *job) for name, job in plan["jobs"].items()}
    Path(results_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
