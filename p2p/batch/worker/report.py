"""A part's totals: its progress file and its metadata."""

import json
import re
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from p2p import files
from p2p.batch import progress
from p2p.batch.job import Job
from p2p.batch.progress import MAX_CAUSES, Cause, Progress
from p2p.batch.worker.sender import seed_of
from p2p.data.results.layout import Layout
from p2p.data.results.responses import Result, Seen
from p2p.errors import P2PError

_METADATA_VERSION = 1
_MAX_HISTORY = 200
_LATELY_S = 120
_OTHER_CAUSES = "other causes"


class Report:
    """Counts come from the results themselves, so a kill cannot leave them wrong."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job, self._layout = job, layout
        self._path = job.progress_file or layout.progress
        try:
            self.earlier = progress.read(self._path) or Progress()
        except P2PError:  # All but the times can be counted again.
            self.earlier = Progress()
        self.progress = Progress(
            working_s=self.earlier.working_s,
            starting_s=self.earlier.starting_s,
            history=list(self.earlier.history),
            idle_attempts=self.earlier.idle_attempts,
        )
        self.finished = Seen()
        self._answer_tokens = self._estimated = 0
        self._recent: deque[tuple[float, int, int]] = deque()

    @property
    def count(self) -> int:
        return self.progress.succeeded + self.progress.failed

    def take(self, result: Result) -> bool:
        """Whether its row had no result yet."""
        if not self.finished.add(result.index):
            return False
        now, counts = self.progress, result.counts
        if result.error:
            now.failed += 1
            self._note_cause(result.error)
        else:
            now.succeeded += 1
            now.cut_off += counts.cut_off
            now.prompt_tokens += counts.prompt_tokens
            now.completion_tokens += counts.completion_tokens
            self._answer_tokens += counts.answer_tokens
            self._estimated += counts.estimated
        return True

    def _note_cause(self, error: dict[str, Any]) -> None:
        causes, message = self.progress.causes, str(error.get("message"))
        kind = message.partition(": ")[2] if error.get("code") == "invalid_row" else message
        kind = re.sub(r"\d+", "N", re.sub(r'"[^"]*"', '"…"', kind))
        name = f"{error.get('code')}: {kind[:100]}"
        if name not in causes and len(causes) >= MAX_CAUSES - 1:
            name = _OTHER_CAUSES
        causes.setdefault(name, Cause(0, message[:300])).rows += 1

    def measure(self) -> None:
        """Call it when requests start, and then every few seconds."""
        now, recent = self.progress, self._recent
        recent.append((time.monotonic(), self.count, now.completion_tokens))
        # Long answers may come minutes apart, so the window always reaches back past one.
        while (
            len(recent) > 2
            and recent[-1][0] - recent[1][0] > _LATELY_S
            and recent[1][1] < self.count
        ):
            recent.popleft()
        if len(recent) > 1:
            now.working_s += recent[-1][0] - recent[-2][0]
            seconds, rows, tokens = (
                new - old for old, new in zip(recent[0], recent[-1], strict=True)
            )
            now.rows_per_s, now.completion_tokens_per_s = rows / seconds, tokens / seconds
        now.history.append((round(time.time(), 1), self.count, now.completion_tokens))
        if len(now.history) > _MAX_HISTORY:
            _thin(now.history)

    def metadata(self) -> dict[str, Any]:
        job, now = self._job, self.progress
        times = [
            datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
            for at, _, _ in now.history[:1] + now.history[-1:]
        ]
        started_at, updated_at = times or (None, None)
        return {
            "version": _METADATA_VERSION,
            "p2p_vllm": version("p2p-vllm"),
            "state": now.state,
            "model": job.data.model,
            "input": job.data.path,
            "request_values": dict(job.data.request_values),
            "num_samples": job.data.num_samples,
            "sample_seed": job.data.sample_seed if job.data.num_samples else None,
            "rank": job.part,
            "num_workers": job.parts,
            "seed": seed_of(job),
            "rows": now.rows,
            "succeeded": now.succeeded,
            "failed": now.failed,
            "cut_off": now.cut_off,
            "success_rate": _share(now.succeeded, self.count),
            "timing": {
                "started_at": started_at,
                "updated_at": updated_at,
                "starting_s": round(now.starting_s, 3),
                "working_s": round(now.working_s, 3),
                "rows_per_s": _share(self.count, now.working_s),
                "completion_tokens_per_s": _share(now.completion_tokens, now.working_s),
            },
            "tokens": {
                "prompt": now.prompt_tokens,
                "completion": now.completion_tokens,
                "completion_without_reasoning": self._answer_tokens,
                "reasoning": now.completion_tokens - self._answer_tokens,
                "rows_estimated": self._estimated,
            },
        }

    def save(self, what: Progress) -> None:
        """Another thread may call this: encoding holds Python's lock throughout."""
        progress.write(self._path, what)

    def save_metadata(self) -> None:
        text = json.dumps(self.metadata(), indent=2, default=str) + "\n"
        files.replace(self._layout.metadata, text.encode())


def note_refusal(path: Path, why: str) -> None:
    """For whoever reports on the run. A part that is done stays so."""
    with suppress(P2PError):
        earlier = progress.read(path) or Progress()
        if earlier.state != "done":
            progress.write(path, msgspec.structs.replace(earlier, state="crashed", error=why))


def _share(amount: float, whole: float) -> float | None:
    return round(amount / whole, 6) if whole else None


def _thin(history: list[tuple[float, int, int]]) -> None:
    """Drops the point whose neighbours are closest, so the rest spread evenly."""
    inner = range(1, len(history) - 1)
    del history[min(inner, key=lambda at: history[at + 1][0] - history[at - 1][0])]
