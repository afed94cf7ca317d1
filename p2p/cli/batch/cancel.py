"""`p2p batch cancel`: stop a run's jobs, and no others."""

import argparse

from p2p.batch.runs import jobs
from p2p.batch.runs.folder import Run
from p2p.cli.batch import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_run_dir(parser)


def run(args: argparse.Namespace) -> None:
    if count := jobs.cancel(Run.open(args.run_dir)):
        print(f"Cancelled {count:,} of this run's jobs. `p2p batch submit` goes on from here.")
    else:
        print("This run has no jobs.")
