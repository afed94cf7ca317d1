"""`p2p batch export`: join the responses to their input rows."""

import argparse
from pathlib import Path

from p2p.batch.runs.export import Format, export
from p2p.batch.runs.folder import Run
from p2p.cli.batch import _flags
from p2p.errors import P2PError

_FORMATS: dict[str, Format] = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_run_dir(parser)
    add = parser.add_argument
    add("--output", "-o", type=_flags.path, metavar="FILE", help="(default: RUN/export.parquet)")
    add("--format", choices=["parquet", "jsonl"], help="(default: as the file's name says)")


def run(args: argparse.Namespace) -> None:
    source = Run.open(args.run_dir)
    path: Path = args.output or source.folder / f"export.{args.format or 'parquet'}"
    if not (kind := args.format or _FORMATS.get(path.suffix.lower())):
        raise P2PError(f"end the name {path.name} with .parquet or .jsonl, or give --format.")
    counts = export(source, path, kind)
    print(f"Wrote {counts.succeeded:,} answered and {counts.failed:,} failed rows to {path}.")
    if counts.unfinished:
        print(f"{counts.unfinished:,} rows are unfinished, and are not in it.")
