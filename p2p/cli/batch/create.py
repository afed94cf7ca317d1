"""`p2p batch create`: make a run folder from a config."""

import argparse
import shlex

from p2p.batch.runs.create import create
from p2p.cli.batch import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_config(parser)
    about = "a new folder, which all nodes see"
    parser.add_argument(
        "--output", "-o", type=_flags.path, required=True, metavar="RUN", help=about
    )
    _flags.add_sample(parser)


def run(args: argparse.Namespace) -> None:
    rows = create(args.config, args.output, args.num_samples, args.sample_seed).record.rows
    parts = "one part" if len(rows) == 1 else f"{len(rows):,} parts"
    print(f"Created a run of {sum(rows):,} rows in {parts}. Start it with:")
    print(f"  p2p batch submit --run-dir {shlex.quote(str(args.output))}")
