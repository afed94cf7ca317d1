"""Weights & Biases: a run for each attempt of each worker. Its faults never stop the rows."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from typing import Any

from p2p.batch.job import Job
from p2p.batch.worker import tokens
from p2p.batch.worker.part import Part
from p2p.data.results import parts
from p2p.errors import P2PError

log = logging.getLogger(__name__)

SAMPLES = 20
_COLUMNS: list[Any] = ["custom_id", "prompt", "reasoning", "generation", "finish_reason"]
_CONFIG = ("model", "input", "num_samples", "rank", "num_workers", "seed", "rows")
_START_S = 30
_FINISH_S = 30


def require(job: Job) -> None:
    if job.tracking and find_spec("wandb") is None:
        raise P2PError("--use-wandb needs the wandb extra: uv sync --extra wandb.")


class Tracker:
    def __init__(self, part: Part) -> None:
        self._part, self._job, self._report = part, part.job, part.report
        self._run: Any = None

    def start(self) -> None:
        if self._job.tracking:
            with _warning("W&B did not start, so this run is kept offline for `wandb sync`"):
                self._start(None)
            if self._run is None:
                with _warning("W&B did not start offline either"):
                    self._start("offline")

    def _start(self, mode: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        assert self._job.tracking
        tracking, metadata = self._job.tracking, self._report.metadata()
        folder = os.environ.get("WANDB_DIR") or self._part.layout.private
        # The console and the command line may hold what the user never meant to upload.
        settings = wandb.Settings(
            console="off",
            x_disable_meta=True,
            disable_git=True,
            init_timeout=_START_S,
            finish_timeout=_FINISH_S,
        )
        self._run = wandb.init(
            project=tracking.project or os.environ.get("WANDB_PROJECT") or "p2p-batch",
            entity=tracking.entity,
            group=tracking.group,
            name=f"{tracking.group}-rank-{self._job.part}",
            config={name: metadata[name] for name in _CONFIG},
            dir=folder,
            mode=mode,
            settings=settings,
        )

    def log(self) -> None:
        if self._run:
            now, metadata = self._report.progress, self._report.metadata()
            values = {name: metadata[name] for name in ("succeeded", "failed", "success_rate")}
            values |= {f"tokens/{name}": count for name, count in metadata["tokens"].items()}
            values["throughput/rows_per_s"] = now.rows_per_s
            values["throughput/completion_tokens_per_s"] = now.completion_tokens_per_s
            with _warning("W&B took no figures"):
                self._run.log(values)

    def finish(self) -> None:
        if self._run:
            import wandb

            self.log()
            with _warning("W&B did not finish"):
                state = self._report.progress.state
                if state == "done":
                    self._run.log({"sample_generations": wandb.Table(_COLUMNS, self._samples())})
                self._run.summary.update({"state": state, **self._report.metadata()["timing"]})
                self._run.finish(exit_code=int(state == "crashed"))

    def _samples(self) -> list[list[str]]:
        job = self._job
        saved = parts.read(job.output_dir, job.output_format, job.part, job.parts)
        answered = (each for each in saved if each.response and each.response.get("choices"))
        chosen = {each.index: each for each in islice(answered, SAMPLES)}
        table = []
        for row in self._part.requests(sorted(chosen)):
            result = chosen[row.index]
            body = result.turns[-1]["request"] if result.turns else row.body or {}
            choice = (result.response or {})["choices"][0]
            asked = (
                body["messages"][-1].get("content") if "messages" in body else body.get("prompt")
            )
            cells = (row.id, asked, *tokens.split(choice), choice.get("finish_reason"))
            table.append([str(cell) for cell in cells])
        return table


@contextmanager
def _warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", what, error)
