"""`batch export` against an older commit's: python -m benchmarks.export [--against COMMIT]

Each side answers the rows with its own worker, and exports its own run to Parquet.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.batch import instant_server, write_rows
from p2p.cli.bench.isolation import isolate
from p2p.errors import P2PError

_ROOT = Path(__file__).parents[1]
_PARTS = 4
# What the run's jobs would do, with no cluster.
_WORK = """
from pathlib import Path
from p2p.batch.runs import fixed
from p2p.batch.runs.folder import Run
from p2p.batch.worker.work import work
run = Run.open(Path("run"))
for part in run.parts:
    work(run.job(run.config(), part), fixed.unchanged_rows(run, run.config()))
"""
_CHECK = """
import sys, pyarrow.parquet as pq
table = pq.read_table("run/export.parquet", columns=["custom_id", "row_id", "response_text"])
ids = [f"row-{number}" for number in range(int(sys.argv[1]))]
assert table["custom_id"].to_pylist() == table["row_id"].to_pylist() == ids
assert table["response_text"].null_count == 0
"""


class Side:
    def __init__(self, name: str, code: Path, folder: Path) -> None:
        self.name, self._code, self._folder = name, code, folder
        self.exports: list[tuple[float, float, int]] = []  # seconds, of the CPU too, and peak bytes

    def answer(self, rows: Path, url: str, stored: str) -> None:
        config = {"model": "m", "api_base_url": url, "dataset_path": str(rows)}
        config |= {"num_data_shards": str(_PARTS), "output_format": stored}
        self._folder.mkdir()
        (self._folder / "config.yaml").write_bytes(msgspec.yaml.encode(config))
        self._python("-m", "p2p", "batch", "create", "--config=config.yaml", "--output=run")
        self._python("-c", _WORK)

    def export(self, count: int) -> None:
        took = self._python("-m", "p2p", "batch", "export", "--run-dir=run")
        self.exports.append(took)
        print(f"{self.name}: {took[0]:.1f} s, {took[1]:.1f} s of CPU, {took[2] / 1e6:.0f} MB")
        self._python("-c", _CHECK, str(count))

    def _python(self, *words: str) -> tuple[float, float, int]:
        env = os.environ | {"PYTHONPATH": str(self._code)}
        with tempfile.TemporaryFile() as log:
            began = time.perf_counter()
            child = subprocess.Popen(
                [sys.executable, *words], cwd=self._folder, env=env, stdout=log, stderr=log
            )
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - began
            if child.returncode:
                log.seek(0)
                raise P2PError(f"{self.name} failed: {log.read().decode()}")
        return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def _checkout(commit: str, folder: Path) -> Path:
    files = subprocess.run(["git", "archive", commit, "p2p"], cwd=_ROOT, capture_output=True)
    if files.returncode:
        raise P2PError(files.stderr.decode().strip())
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=files.stdout, check=True)
    return folder


def compare(scratch: Path, args: argparse.Namespace) -> None:
    rows = write_rows(scratch / "rows.jsonl", args.rows)
    ours = Side("this checkout", _ROOT, scratch / "ours")
    older = Side(args.against, _checkout(args.against, scratch / "code"), scratch / "older")
    isolate()
    with instant_server() as url:
        for side in (ours, older):
            side.answer(rows, url, args.output_format)
    for _ in range(args.rounds):
        for side in (ours, older):
            side.export(args.rows)
    for at, what in enumerate(("speed", "speed by CPU time")):
        ratios = [old[at] / new[at] for new, old in zip(ours.exports, older.exports, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{what}: {spread}; target: 3 or more")
    print(f"peak memory: {max(each[2] for each in ours.exports) / 1e6:.0f} MB; target: 400 at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="8ec7de7", metavar="COMMIT")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    about = "in which the run keeps its results"
    choices = ("parquet", "jsonl")
    parser.add_argument("--output-format", choices=choices, default="parquet", help=about)
    args = parser.parse_args()
    print(f"load average: {os.getloadavg()[0]:.1f}", flush=True)
    try:
        with tempfile.TemporaryDirectory(prefix="p2p-bench-") as scratch:
            compare(Path(scratch), args)
    except (P2PError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
