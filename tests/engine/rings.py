"""Runs a whole ring on the fake GPU, a process for each stage, and reports what each stage saw."""

import multiprocessing
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

# One server imports vLLM, and every stage is forked from it.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.engine.preload"])
_TIMEOUT_S = 170


@dataclass
class Ring:
    model: Path
    split: tuple[int, ...]
    cache: Path  # vLLM's cache folder, the same for every stage
    options: dict  # given to every rank
    own_options: dict = field(default_factory=dict)  # by rank
    prompts: tuple[str, ...] = ()
    max_tokens: int = 3
    one_gpu: bool = False

    def run(self):
        """A report from each stage, in rank order."""
        stages = len(self.split)
        inboxes = [_processes.Queue() for _ in range(stages)]
        reports = _processes.Queue()
        ledger = _processes.Array("q", stages)
        children = [
            _processes.Process(target=_stage, args=(self, rank, inboxes, ledger, reports))
            for rank in range(stages)
        ]
        deadline = time.monotonic() + _TIMEOUT_S
        found = {}
        try:
            for child in children:
                child.start()
            while len(found) < stages:
                rank, report = reports.get(timeout=deadline - time.monotonic())
                if isinstance(report, str):
                    raise StageFailed(f"rank {rank}: {report}")
                found[rank] = report
        finally:
            for child in children:
                if child.pid is not None:
                    child.kill()
                    child.join()
        return [found[rank] for rank in range(stages)]


class StageFailed(Exception):
    pass


def _stage(ring, rank, inboxes, ledger, reports):
    try:
        from tests.engine import stage_process

        reports.put((rank, stage_process.run(ring, rank, inboxes, ledger)))
    except BaseException as error:
        error.__suppress_context__ = False  # a user is spared vLLM's own traceback
        reports.put((rank, traceback.format_exc()))
