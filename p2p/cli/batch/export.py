"""`p2p batch export`: write the answers beside their input rows."""

import argparse
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from p2p.batch.export import hub
from p2p.batch.export.choices import Shape
from p2p.batch.export.export import export
from p2p.batch.export.tables import Format
from p2p.batch.folders import open_batch
from p2p.cli import inputs
from p2p.cli.batch import _flags
from p2p.data.spec import Data
from p2p.errors import P2PError

_FORMATS: dict[str, Format] = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_run_dir(parser, or_output=True)
    add = parser.add_argument
    about = "(default: RUN/export.parquet, or beside an output folder, RUN-export.parquet)"
    add("--output", "-o", type=_flags.path, metavar="FILE", help=about)
    add("--format", choices=get_args(Format), help="(default: as the file's name says)")
    about = "of a request's n: a row for each (default), lists in one row, or only the first"
    add("--choices", choices=get_args(Shape), default="rows", help=about)
    add("--without-input", action="store_true", help="leave out the input's columns")
    add("--push-to-hub", metavar="OWNER/NAME", help="also upload it, as a private dataset")
    add("--public", action="store_true", help="let anyone read that dataset")

    about = "As for `p2p batch run`, where its output folder lacks them or the input has moved."
    group = parser.add_argument_group("input", about)
    _flags.add_input(group, required=False)
    group.add_argument("--system", metavar="TEXT")


def run(args: argparse.Namespace) -> None:
    batch, repo = open_batch(args.run_dir, _reading(args)), args.push_to_hub
    path: Path = args.output or batch.default_export(args.format or "parquet")
    if not (kind := args.format or _FORMATS.get(path.suffix.lower())):
        raise P2PError(f"end the name {path.name} with .parquet or .jsonl, or give --format.")
    if repo is not None:
        if kind != "parquet":
            raise P2PError("--push-to-hub uploads Parquet. Leave out --format and --output.")
        hub.check(repo, args.public)
    elif args.public:
        raise P2PError("--public is for a dataset. Add --push-to-hub.")

    counts = export(batch, path, kind, args.choices, with_input=not args.without_input)
    print(f"Wrote {counts.succeeded:,} answered and {counts.failed:,} failed rows to {path}.")
    if counts.unfinished:
        print(f"{counts.unfinished:,} rows are unfinished, and are not in it.")
    if counts.stale:
        print(f"Left out {counts.stale:,} results whose rows have changed or are gone.")
    if repo is not None:
        if not counts.succeeded:
            raise P2PError(f"no row has an answer, so {repo} is left as it is.")
        is_public = hub.upload(path, repo, args.public)
        print(
            f"Uploaded it to the dataset {repo}, which is {'public' if is_public else 'private'}."
        )


def _reading(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of Data that flags give. Their paths start here, and not where a worker was."""
    path = args.input or ""
    if os.path.exists(path := os.path.expanduser(path)) or set("*?[") & set(path):  # noqa: PTH110, PTH111
        path = str(Path(path).absolute())
    given = {"api": args.api_type, "num_samples": args.num_samples, "sample_seed": args.sample_seed}
    data, blank = inputs.data_from(args, path), Data("", "", server=None)
    for name in (field.name for field in fields(Data)):
        if (value := getattr(data, name)) != getattr(blank, name):
            given[name] = value.absolute() if isinstance(value, Path) else value
    return {name: value for name, value in given.items() if value is not None}
