"""Two replicas on a core each behind a batch worker, against one of them."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Self
from unittest import mock

from benchmarks.fleet import SPEEDUP, others_cpu_s, two_cores
from p2p.batch import job as jobs
from p2p.batch.worker.server import Server
from p2p.cli.bench import prompts
from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.errors import P2PError
from p2p.settings import DEFAULT_MODEL

RUNNING, ROWS, TOKENS = 16, 48, 32  # on each replica


class _Kept(Server):
    """It outlasts each job, so that many short rounds can take turns."""

    def __enter__(self) -> Self:
        return self if self._processes else super().__enter__()

    def __exit__(self, *_: object) -> None:
        pass


class _Worker:
    def __init__(self, folder: Path, model: Path) -> None:
        self._folder, self._model, self._jobs = folder, str(model), 0
        self._prompts = iter(prompts.short(prompts.MAX_REQUESTS))  # None is in a prefix cache.
        flags = "--data-parallel-size=2", "--max-model-len=512", f"--max-num-seqs={RUNNING}"
        self._own = jobs.Server(flags, log_file=folder / "server.log")
        self.server = _Kept(jobs.Job(jobs.Data("", self._model), folder, server=self._own), folder)
        os.environ["VLLM_API_KEY"] = self.server.key

    def tokens_per_s(self, replicas: int) -> float:
        """Of a whole job, from reading its rows to saving the last."""
        from p2p.batch.worker import work  # It starts threads, which the isolation must precede.

        self._jobs += 1
        source, rows = self._folder / f"{self._jobs}.jsonl", replicas * ROWS
        lines = (json.dumps({"prompt": next(self._prompts)}) + "\n" for _ in range(rows))
        source.write_text("".join(lines))
        values = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
        data = jobs.Data(str(source), self._model, request_values=values)
        how = self._own if replicas == 2 else jobs.Server(base_url=self.server.base_urls[0])
        job = jobs.Job(data, source.with_suffix(""), server=how)
        with mock.patch.object(work, "Server", (lambda *_: self.server) if how.flags else Server):
            began = time.perf_counter()
            tokens = work.work(job).progress.completion_tokens
        if tokens != rows * TOKENS:
            raise P2PError(f"the worker got {tokens} tokens, so the runs cannot be compared.")
        return tokens / (time.perf_counter() - began)


def run(folder: Path, model: Path, rounds: int) -> bool:
    cores = two_cores()
    worker = _Worker(folder, model)
    speeds: dict[int, list[float]] = {1: [], 2: []}
    try:
        worker.tokens_per_s(2)
        began, others_s = time.monotonic(), others_cpu_s(cores)
        for number in range(rounds):
            for replicas in (1, 2) if number % 2 else (2, 1):
                speeds[replicas].append(worker.tokens_per_s(replicas))
        share = (others_cpu_s(cores) - others_s) / (2 * (time.monotonic() - began))
    finally:
        Server.__exit__(worker.server)
    ratios = [two / one for one, two in zip(speeds[1], speeds[2], strict=True)]
    print(
        f"one replica: {statistics.median(speeds[1]):.0f} tokens/s; two: "
        f"{statistics.median(speeds[2]):.0f}; {statistics.median(ratios):.2f}x, from "
        f"{min(ratios):.2f} to {max(ratios):.2f} (target: at least {SPEEDUP})\n"
        f"other programs used {max(0, share):.0%} of the two cores meanwhile"
    )
    return statistics.median(ratios) >= SPEEDUP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=8, choices=range(1, 25), metavar="N")
    args = parser.parse_args()
    try:
        model = Path(args.model) if Path(args.model).is_dir() else fetch_model(args.model)
        isolate()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with tempfile.TemporaryDirectory(prefix="p2p-") as folder:
            if not run(Path(folder), model, args.rounds):
                raise P2PError("the target was missed.")
    except P2PError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
