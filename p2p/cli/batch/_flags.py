"""Flags that the commands of a run share."""

import argparse
from pathlib import Path


def path(text: str) -> Path:
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text[:40]!r}")
    return int(text)


def add_config(parser: argparse.ArgumentParser) -> None:
    about = "from `p2p batch init`, or inference-hive's"
    parser.add_argument("--config", "-c", type=path, required=True, metavar="FILE", help=about)


def add_run_dir(parser: argparse.ArgumentParser, or_output: bool = False) -> None:
    about = "the folder that `p2p batch create` made" + ", or `p2p batch run`" * or_output
    parser.add_argument("--run-dir", type=path, required=True, metavar="RUN", help=about)


def add_sample(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--num-samples", type=positive, metavar="N", help="take only a random sample of the rows")
    add("--sample-seed", type=int, default=0, metavar="N", help="of that sample (default: 0)")
