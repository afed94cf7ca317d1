"""A batch worker against its targets: python -m benchmarks.batch engine|client|scale"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from p2p.batch import progress
from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.data.results.layout import Layout
from p2p.deploy.cluster.replica import P2P
from p2p.errors import P2PError
from p2p.node.process import Child
from p2p.settings import DEFAULT_MODEL

_PROMPT = "Rate this text from 1 to 5, and say why. " + "The tide comes in twice a day. " * 6
_PLAIN_CONNECTIONS = (4, 16, 64, 256)


def write_rows(path: Path, count: int) -> Path:
    with path.open("w") as file:
        for number in range(count):
            body = {"messages": [{"role": "user", "content": f"{_PROMPT}{number}"}]}
            row = {"custom_id": f"row-{number}", "url": "/v1/chat/completions", "body": body}
            file.write(json.dumps(row) + "\n")
    return path


@contextmanager
def instant_server() -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "benchmarks.batch_server"]
    with Child.run("the server", command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def run_worker(rows: Path, url: str, form: str) -> tuple[float, float, int]:
    """Seconds for the whole command, those of them spent sending, and its peak resident bytes."""
    with tempfile.TemporaryDirectory(dir=rows.parent) as folder, tempfile.TemporaryFile() as log:
        command = [*P2P, "batch", "run", f"--input={rows}", "--model=m", f"--base-url={url}"]
        command += [f"--output-dir={folder}", f"--output-format={form}"]
        began = time.perf_counter()
        worker = subprocess.Popen(command, stderr=log)
        _, status, usage = os.wait4(worker.pid, 0)
        seconds, worker.returncode = time.perf_counter() - began, status
        done = progress.read(Layout(Path(folder), form, 0, 1).progress)
        if status or not done or done.succeeded != done.rows:
            log.seek(0)
            raise P2PError(f"the worker failed: {log.read().decode()}")
    return seconds, done.working_s, usage.ru_maxrss * 1024


async def plain_loop(rows: Path, url: str, connections: int, seconds: float) -> float:
    """Rows a second of the loop that a user would write. Its start is not timed."""
    from openai import AsyncOpenAI

    async def lane(lines: Iterator[str]) -> int:
        count = 0
        for row in map(json.loads, lines):
            answer = await client.chat.completions.create(model="m", **row["body"])
            out.write(json.dumps({"id": row["custom_id"], "response": answer.model_dump()}) + "\n")
            count += 1
            if time.perf_counter() > deadline:
                break
        return count

    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        with rows.open() as lines, tempfile.TemporaryFile("w", dir=rows.parent) as out:
            deadline = 0.0
            await lane(lines)
            began = time.perf_counter()
            deadline = began + seconds
            counts = await asyncio.gather(*(lane(lines) for _ in range(connections)))
    return sum(counts) / (time.perf_counter() - began)


def client(scratch: Path, args: argparse.Namespace) -> None:
    count = args.rows or 50_000
    rows, ratios = write_rows(scratch / "rows.jsonl", count), []
    isolate()
    with instant_server() as url:
        tried = {n: asyncio.run(plain_loop(rows, url, n, 3)) for n in _PLAIN_CONNECTIONS}
        best = max(tried, key=tried.__getitem__)
        print("AsyncOpenAI by connections:", ", ".join(f"{n}: {r:,.0f}" for n, r in tried.items()))
        for _ in range(args.rounds):
            plain = asyncio.run(plain_loop(rows, url, best, 8))
            ours = count / run_worker(rows, url, args.output_format)[0]
            print(f"worker {ours:,.0f} rows/s, AsyncOpenAI {plain:,.0f}", flush=True)
            ratios.append(ours / plain)
    print(f"worker against AsyncOpenAI: {_spread(ratios)}; target: 2 or more")


def scale(scratch: Path, args: argparse.Namespace) -> None:
    """The small job runs before and after the large one, since a machine's speed drifts."""
    large = args.rows or 1_000_000
    smalls = [large // 10] * args.rounds
    rows = {count: write_rows(scratch / f"{count}.jsonl", count) for count in {large, *smalls}}
    times: dict[int, list[tuple[float, float]]] = {count: [] for count in rows}
    most = 0
    isolate()
    with instant_server() as url:
        for count in (*smalls, large, *smalls):
            seconds, sending_s, peak = run_worker(rows[count], url, args.output_format)
            times[count].append((seconds / count, sending_s / count))
            most = max(most, peak)
            print(
                f"{count:,} rows: {1e6 * seconds / count:.0f} µs a row, "
                f"{1e6 * sending_s / count:.0f} of them sending; peak {peak / 1e6:.0f} MB",
                flush=True,
            )
    usual = map(statistics.fmean, zip(*times[smalls[0]], strict=True))
    whole, sending = (new / old for old, new in zip(usual, times[large][0], strict=True))
    print(f"peak memory: {most / 1e6:.0f} MB; target: under 500")
    print(f"time a row: {whole:.2f} ({sending:.2f} while sending); target: 1 or less")


def engine(scratch: Path, args: argparse.Namespace) -> None:
    model = fetch_model(DEFAULT_MODEL)
    isolate()
    from benchmarks import batch_engine  # It starts threads, which must be isolated too.

    cores = args.engine_cores or max(1, len(os.sched_getaffinity(0)) - 1)
    ratios = []
    for own, ours in batch_engine.rounds(scratch, model, args.rows or 96, cores, args.rounds):
        print(f"worker {ours:.1f} tokens/s, the engine by itself {own:.1f}", flush=True)
        ratios.append(ours / own)
    print(f"worker against the engine: {_spread(ratios)}; target: 0.95 or more")


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    benchmarks = {"engine": engine, "client": client, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--rows", type=int, help="(default: 96, 50,000 and 1,000,000)")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--output-format", choices=("jsonl", "parquet"), default="jsonl")
    parser.add_argument("--engine-cores", type=int, help="(default: all but one)")
    args = parser.parse_args()
    print(f"load average: {os.getloadavg()[0]:.1f}", flush=True)
    try:
        with tempfile.TemporaryDirectory(prefix="p2p-bench-") as scratch:
            benchmarks[args.benchmark](Path(scratch), args)
    except (P2PError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
