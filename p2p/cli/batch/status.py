"""`p2p batch status`: show how a batch is going."""

import argparse
import sys
import time

import msgspec

from p2p.batch.folders import open_batch
from p2p.batch.status import report
from p2p.batch.status.summary import look
from p2p.cli.batch import _flags
from p2p.data.escaping import json_line

_WATCH_S = 10
_CLEAR = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_run_dir(parser, or_output=True)
    add = parser.add_argument
    add("--detailed", action="store_true", help="a line for each part")
    add("--shards", "--parts", type=int, nargs="+", default=[], metavar="N", help="only these")
    add(
        "--watch",
        type=_flags.positive,
        nargs="?",
        const=_WATCH_S,
        metavar="SECONDS",
        help=f"look again every {_WATCH_S} s, or as given, until no job is left",
    )
    add("--json", action="store_true", help="print a line of JSON")
    add("--plot", type=_flags.path, metavar="FILE", help="also draw it, as PNG, SVG or PDF")


def run(args: argparse.Namespace) -> None:
    while True:
        watched = open_batch(args.run_dir)  # anew, since a worker may have only just begun
        status = look(watched, args.shards)
        if args.json:
            print(json_line(msgspec.to_builtins(status)), flush=True)
        else:
            start = _CLEAR if args.watch and sys.stdout.isatty() else ""
            text = report.as_text(status, watched.is_run, args.detailed or bool(args.shards))
            print(start + text, flush=True)
        if args.plot:
            from p2p.batch.status.plot import draw  # matplotlib is slow to import

            draw(watched, status, args.plot)
        if not (args.watch and (status.has_jobs or "unknown" in status.states)):
            return
        time.sleep(args.watch)
