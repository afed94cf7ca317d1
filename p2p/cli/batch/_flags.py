"""Flags that the batch commands share."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from p2p.data.spec import Api


def path(text: str) -> Path:
    return Path(text).expanduser()


def number(kind: type, low: float, high: float = 2**53) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if low <= (value := kind(text)) <= high:
                return value
        what = "a whole number" if kind is int else "a number"
        limits = f"of at least {low}" if high == 2**53 else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not {what} {limits}")

    return parse


positive = number(int, 1)


def add_config(parser: argparse.ArgumentParser) -> None:
    about = "from `p2p batch init`, or inference-hive's"
    parser.add_argument("--config", "-c", type=path, required=True, metavar="FILE", help=about)


def add_run_dir(parser: argparse.ArgumentParser, or_output: bool = False) -> None:
    about = "the folder that `p2p batch create` made" + ", or `p2p batch run`" * or_output
    parser.add_argument("--run-dir", type=path, required=True, metavar="RUN", help=about)


def add_input(group: argparse._ArgumentGroup, required: bool) -> None:
    """What a run has in its config."""
    from p2p.cli import inputs  # Most commands of a run need none of the settings.

    group.add_argument("--input", "-i", required=required, help=inputs.SOURCES)
    inputs.add_reading_flags(group)
    group.add_argument("--api-type", choices=get_args(Api), help="(default: told from each row)")
    add_sample(group, seed=None)


def add_sample(parser: argparse._ActionsContainer, seed: int | None = 0) -> None:
    add = parser.add_argument
    add("--num-samples", type=positive, metavar="N", help="take only a random sample of the rows")
    about = f"of that sample (default: {'--seed, or 0' if seed is None else seed})"
    add("--sample-seed", type=int, default=seed, metavar="N", help=about)
