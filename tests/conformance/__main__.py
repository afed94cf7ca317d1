"""Checks every architecture that both vLLM and Transformers know, and writes the docs' table."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from p2p.cli.bench.isolation import isolate


def main():
    parser = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, as vLLM names them")
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints and logs")
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    isolate()

    from tests.conformance import sweep, table, tiny
    from tests.support.ranks import settle_fork_server

    def check(name):
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            verdict = sweep.check(name, folder.resolve(), options.stages)
        print(f"{name}: {verdict.kind}. {verdict.detail or verdict.reason}", flush=True)
        return name, verdict

    settle_fork_server()
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = dict(pool.map(check, options.names or tiny.architectures()))
    if options.stages == parser.get_default("stages"):
        found = {table.short(name): (each.kind, each.reason) for name, each in verdicts.items()}
        table.write(table.read() | found if options.names else found)
    return any(verdict.kind.isupper() for verdict in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
