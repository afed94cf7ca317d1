"""`p2p batch validate`: check a config and its data, and print samples."""

import argparse

from p2p.batch.runs.validate import validate
from p2p.cli.batch import _flags
from p2p.data.escaping import json_line, printable
from p2p.errors import P2PError

_SAMPLE_CHARACTERS = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_config(parser)
    _flags.add_sample(parser)


def run(args: argparse.Namespace) -> None:
    findings = validate(args.config, args.num_samples, args.sample_seed)
    for row in findings.samples:
        body = json_line(row.body)
        if len(body) > _SAMPLE_CHARACTERS:
            body = f"{body[: _SAMPLE_CHARACTERS // 2]} [...] {body[-_SAMPLE_CHARACTERS // 2 :]}"
        print(printable(f"{row.place}, id {json_line(row.id)}, to {row.path}:\n  {body}\n"))
    for label, lines in (("note", findings.notes), ("problem", findings.problems)):
        for line in lines:
            print(printable(f"{label}: {line}"))
    if findings.problem_count:
        raise P2PError(
            f"{findings.problem_count:,} of {findings.rows:,} rows would fail. Correct them, or "
            "create the run as it is: each then gets an error record."
        )
    print(f"The config and its {findings.rows:,} rows are valid.")
