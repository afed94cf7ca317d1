"""`p2p batch submit`: submit the parts that are not queued, running or done."""

import argparse

from p2p.batch.runs.folder import Run
from p2p.batch.runs.submit import submit
from p2p.batch.status.report import ranges
from p2p.cli.batch import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_run_dir(parser)
    add = parser.add_argument
    add("--limit", type=_flags.positive, metavar="N", help="submit at most N parts")
    add("--retry-failed", action="store_true", help="also try the rows that failed again")


def run(args: argparse.Namespace) -> None:
    outcome = submit(Run.open(args.run_dir), args.limit, args.retry_failed)
    if outcome.new or outcome.changed or outcome.set_aside:
        print(
            f"The input has {outcome.new:,} new and {outcome.changed:,} changed rows to answer. "
            f"{outcome.set_aside:,} results that it no longer asks for were set aside."
        )
    if outcome.jobs:
        ids = ranges([int(job) for job in outcome.jobs.values()])
        print(f"Submitted part {ranges(list(outcome.jobs))} as job {ids}.")
    else:
        print("Nothing to submit.")
    others = {
        "queued or running": outcome.queued,
        "done": outcome.done,
        "held back by --limit": outcome.held_back,
    }
    if counts := [f"{count:,} {what}" for what, count in others.items() if count]:
        print(f"Left alone: {', '.join(counts)}.")
