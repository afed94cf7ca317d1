"""`p2p batch part`: what a run's job script calls."""

import argparse

from p2p.batch.runs.folder import Run
from p2p.batch.runs.part import run_part
from p2p.cli.batch import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_run_dir(parser)
    parser.add_argument("--part", type=int, required=True, metavar="N")
    parser.add_argument("--retry-failed", action="store_true")


def run(args: argparse.Namespace) -> None:
    run_part(Run.open(args.run_dir), args.part, args.retry_failed)
