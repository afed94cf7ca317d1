"""A worker against its targets: python -m benchmarks.batch engine|client|scale|killed|corrected"""

import argparse
import asyncio
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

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
_KILLS, _CORRECTIONS = 5, 100


class Used(NamedTuple):
    seconds: float
    cpu_s: float
    peak_bytes: int


def write_rows(path: Path, count: int, corrected: Container[int] = ()) -> Path:
    with path.open("w") as file:
        for number in range(count):
            text = f"{_PROMPT}{number}{' Be brief.' * (number in corrected)}"
            body = {"messages": [{"role": "user", "content": text}]}
            row = {"custom_id": f"row-{number}", "url": "/v1/chat/completions", "body": body}
            file.write(json.dumps(row) + "\n")
    return path


@contextmanager
def instant_server() -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "benchmarks.batch_server"]
    with Child.run("the server", command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def seen(url: str) -> tuple[int, float]:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/seen") as answer:
        return json.load(answer)


def attempt(rows: Path, url: str, layout: Layout, kill_after: int | None = None) -> Used:
    """One whole command, or one that gets SIGKILL after so many requests."""
    command = [*P2P, "batch", "run", f"--input={rows}", "--model=m", f"--base-url={url}"]
    command += [f"--output-dir={layout.folder}", f"--output-format={layout.format}"]
    with tempfile.TemporaryFile() as log:
        if kill_after:
            seen(url)
        began, sent = time.perf_counter(), 0
        worker = subprocess.Popen(command, stderr=log)
        while kill_after and not os.waitid(
            os.P_PID, worker.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            time.sleep(0.05)
            if (sent := sent + seen(url)[0]) >= kill_after:
                os.kill(worker.pid, signal.SIGKILL)
                break
        _, status, usage = os.wait4(worker.pid, 0)
        seconds, worker.returncode = time.perf_counter() - began, status
        done = progress.read(layout.progress)
        is_done = not status and done and done.succeeded == done.rows
        if not (status == signal.SIGKILL if kill_after else is_done):
            log.seek(0)
            raise P2PError(f"the worker did not end as it should: {log.read().decode()}")
    return Used(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def run_worker(rows: Path, url: str, form: str) -> tuple[float, float, int]:
    """Seconds for the whole command, those of them spent sending, and its peak resident bytes."""
    with tempfile.TemporaryDirectory(dir=rows.parent) as folder:
        used = attempt(rows, url, layout := Layout(Path(folder), form, 0, 1))
        done = progress.read(layout.progress) or progress.Progress()
    return used.seconds, done.working_s, used.peak_bytes


def check_each_once(layout: Layout, count: int) -> None:
    """As a user reads the results, with no help from the worker's reader."""
    times = bytearray(count)
    for name in _ids(layout):
        times[int(name.removeprefix("row-"))] += 1
    if wrong := count - times.count(1):
        raise P2PError(f"{wrong:,} ids are not in the results exactly once.")


def _ids(layout: Layout) -> Iterator[str]:
    if layout.format == "jsonl":
        with layout.results.open("rb") as file:
            yield from (msgspec.json.decode(line)["custom_id"] for line in file)
    else:
        import pyarrow.parquet as pq  # It starts threads, which the isolation must precede.

        for path in layout.folder.glob("*.parquet"):
            yield from pq.read_table(path, columns=["id"])["id"].to_pylist()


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


def killed(scratch: Path, args: argparse.Namespace) -> None:
    """Against a job of a tenth the size that is not killed, which runs before it and after."""
    large, form = args.rows or 10_000_000, args.output_format
    small = large // 10
    rows = {count: write_rows(scratch / f"{count}.jsonl", count) for count in (small, large)}
    per_row: dict[int, list[Used]] = {small: [], large: []}
    isolate()
    with instant_server() as url:
        for count in (*[small] * args.rounds, large, *[small] * args.rounds):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                layout, kills = Layout(Path(folder), form, 0, 1), _KILLS * (count == large)
                attempts = [
                    attempt(rows[count], url, layout, count // (kills + 1)) for _ in range(kills)
                ]
                attempts.append(attempt(rows[count], url, layout))
                check_each_once(layout, count)
            walls, cpus, peaks = zip(*attempts, strict=True)
            per_row[count].append(used := Used(sum(walls) / count, sum(cpus) / count, max(peaks)))
            print(
                f"{count:,} rows, killed {kills} times, each id once: {1e6 * used.seconds:.0f} µs "
                f"a row, {1e6 * used.cpu_s:.0f} of CPU; peak {used.peak_bytes / 1e6:.0f} MB",
                flush=True,
            )
    [used] = per_row[large]
    seconds, cpu_s, _ = map(statistics.fmean, zip(*per_row[small], strict=True))
    print(f"peak memory: {used.peak_bytes / 1e6:.0f} MB; target: 600 or less")
    print(
        f"time a row: {used.seconds / seconds:.2f}, CPU time {used.cpu_s / cpu_s:.2f}; "
        "target: 1.2 or less"
    )


def corrected(scratch: Path, args: argparse.Namespace) -> None:
    """Each round corrects other rows, spread over the input."""
    count, rows, waits = args.rows or 1_000_000, scratch / "rows.jsonl", []
    layout, changed = Layout(scratch / "out", args.output_format, 0, 1), set[int]()
    step = count // _CORRECTIONS
    if step < args.rounds:
        raise P2PError(f"--rows must be at least {_CORRECTIONS * args.rounds}.")
    isolate()
    with instant_server() as url:
        attempt(write_rows(rows, count), url, layout)
        for number in range(args.rounds):
            changed.update(range(step - 1 - number, step * _CORRECTIONS, step))
            write_rows(rows, count, changed)
            seen(url)
            began = time.monotonic()
            used = attempt(rows, url, layout)
            sent, first_at = seen(url)
            check_each_once(layout, count)
            waits.append(first_at - began)
            print(
                f"{sent} requests (target: {_CORRECTIONS}), the first after {waits[-1]:.1f} s; "
                f"{used.seconds:.1f} s in all, {used.cpu_s:.1f} of CPU; "
                f"peak {used.peak_bytes / 1e6:.0f} MB",
                flush=True,
            )
    print(f"seconds to the first request: {_spread(waits)}; target: 30 or less")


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
    benchmarks |= {"killed": killed, "corrected": corrected}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument(
        "--rows", type=int, help="(default: 96, 50,000, a million, ten million and a million)"
    )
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
