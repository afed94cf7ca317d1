"""`p2p batch init`: write a config to edit."""

import argparse
import sys
from importlib import resources

from p2p import files
from p2p.cli.batch import _flags
from p2p.errors import P2PError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "- is standard output (default: config.yaml)"
    parser.add_argument(
        "--output", "-o", type=_flags.path, default="config.yaml", metavar="FILE", help=about
    )


def run(args: argparse.Namespace) -> None:
    template = (resources.files("p2p.batch.runs") / "template.yaml").read_text()
    if str(args.output) == "-":
        sys.stdout.write(template)
        return
    if args.output.exists():
        raise P2PError(f"{args.output} exists already. Name another file with --output.")
    files.replace(args.output, template.encode())
    print(f"Wrote {args.output}. Set model and dataset_path, then run `p2p batch validate`.")
