"""A benchmark's results: as tables, and as files that are rewritten whenever there is more."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from p2p.cli.bench.bound import bound
from p2p.cli.bench.cases import Measured
from p2p.cli.bench.runs import Run, Spread
from p2p.errors import P2PError
from p2p.files import write_whole

FORMAT_VERSION = 1

_FIGURES: dict[str, Callable[[Run], float | None]] = {
    "tokens_per_s": lambda run: run.tokens_per_s,
    "first_token_s": lambda run: run.first_token_s,
    "token_s": lambda run: run.token_s,
    "token_p99_s": lambda run: run.token_p99_s,
    "tokens_per_trip": lambda run: run.tokens_per_trip,
    "bytes_per_token": lambda run: run.bytes_per_token,
}


class Outcome(msgspec.Struct, kw_only=True):
    """A line of the table of targets."""

    name: str
    case: str
    goal: float
    at_most: bool = False  # the goal is a ceiling
    measured: Spread | None = None
    note: str = ""

    @property
    def met(self) -> bool:
        if self.measured is None:
            return False
        value = self.measured.median
        return value <= self.goal if self.at_most else value >= self.goal


def figures(runs: Sequence[Run]) -> dict[str, Spread]:
    """Those that every run has."""
    found = {name: [figure(run) for run in runs] for name, figure in _FIGURES.items()}
    return {
        name: Spread.of(value for value in values if value is not None)
        for name, values in found.items()
        if values and None not in values
    }


def busy_shares(runs: Sequence[Run]) -> list[float]:
    shares = ([busy_s / run.elapsed_s for busy_s in run.busy_s] for run in runs)
    return [statistics.median(stage) for stage in zip(*shares, strict=True)]


def peak_bytes(runs: Sequence[Run]) -> list[int]:
    """Of each stage's GPU, or without one of its processes."""
    peaks = (run.peak_gpu_bytes or run.peak_bytes for run in runs)
    return [max(stage) for stage in zip(*peaks, strict=True)]


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    return (
        f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.{1 if abs(value) >= 9.995 else 2}f}"
    )


def cases_table(results: Sequence[Measured]) -> str:
    rows = [
        [
            *("System", "Cut", "Link", "Requests", "Tokens/s (range)", "First token, ms"),
            *("Token, ms", "p99", "Tokens a trip", "Bytes a token", "Busy, %", "Peak MB"),
            *("Bound", "Estimate"),
        ]
    ]
    for result in results:
        case, found = result.case, figures(result.runs)
        row = [case.name, ",".join(map(str, result.cut)), str(case.link or "")]
        row.append(f"{case.workload.requests:,} {case.workload.prompts}")
        if rate := found.get("tokens_per_s"):
            spread = f" ({number(rate.least)} to {number(rate.most)})"
            row.append(number(rate.median) + spread * (len(result.runs) > 1))
        else:
            row.append("failed" if result.error else "not run")
        for name in list(_FIGURES)[1:]:
            scale = 1e3 if name.endswith("_s") else 1
            row.append(number(found[name].median * scale) if name in found else "")
        row.append(" ".join(f"{share * 100:.0f}" for share in busy_shares(result.runs)))
        row.append(" ".join(f"{peak / 1e6:,.0f}" for peak in peak_bytes(result.runs)))
        row += [number(rate) if rate else "" for rate in (_bound(result), result.estimate)]
        rows.append(row)
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    failures = [f"\n\n{result.case}: {result.error}" for result in results if result.error]
    return _table(list(zip(*filled, strict=True))) + "".join(failures)


def _bound(result: Measured) -> float | None:
    if not (result.case.system.emulation and result.runs):
        return None
    return bound(result.case, result.runs[0].prompt_tokens)[0]


def outcomes_table(outcomes: Sequence[Outcome]) -> str:
    return _table([["Case", "Target", "Measured", "Met", "Notes"], *map(outcome_row, outcomes)])


def outcome_row(outcome: Outcome) -> list[str]:
    goal = f"{'≤' if outcome.at_most else '≥'} {outcome.goal:g}"
    if (spread := outcome.measured) is None:
        return [outcome.case, goal, "failed", "no", outcome.note]
    # Enough digits that a miss never reads as the goal itself.
    digits = next(
        (n for n in (2, 3) if round(spread.median, n) != round(outcome.goal, n)),
        2 if outcome.met else 4,
    )
    measured = f"{spread.median:.{digits}f}"
    if spread.least != spread.most:
        measured += f" ({spread.least:.2f} to {spread.most:.2f})"
    return [outcome.case, goal, measured, "yes" if outcome.met else "no", outcome.note]


def _table(cells: Sequence[Sequence[str]]) -> str:
    """Markdown that lines up in a terminal too."""
    rows = [[" ".join(cell.replace("|", "/").split()) for cell in row] for row in cells]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": {name: version(name) for name in ("p2p-vllm", "vllm", "torch", "transformers")},
    }


@dataclass
class Report:
    folder: Path
    model: str
    rounds: int
    results: list[Measured] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=_machine)
    started: str = field(default_factory=lambda: time.strftime("%Y-%m-%dT%H:%M:%S%z"))

    def text(self) -> str:
        versions = ", ".join(" ".join(pair) for pair in self.machine["versions"].items())
        method = "One run" if self.rounds == 1 else f"Medians of {self.rounds} runs"
        parts = [
            f"{self.model} on {self.machine['processor']} ({self.machine['cores']} cores); "
            f"{versions}.\n{method} after a warm-up."
        ]
        parts += [cases_table(self.results)] if self.results else []
        parts += [outcomes_table(self.outcomes)] if self.outcomes else []
        return "\n\n".join(parts) + "\n"

    def record(self) -> dict[str, Any]:
        return {
            "format": "p2p-bench",
            "version": FORMAT_VERSION,
            "started": self.started,
            "machine": self.machine,
            "model": self.model,
            "rounds": self.rounds,
            "cases": [_case_record(result) for result in self.results],
            "targets": [msgspec.structs.asdict(each) | {"met": each.met} for each in self.outcomes],
        }

    def save(self) -> None:
        record = msgspec.json.format(msgspec.json.encode(self.record()), indent=1)
        with self.writing():
            write_whole(self.folder / "results.json", record + b"\n")
            write_whole(self.folder / "results.md", self.text().encode())

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise P2PError(
                f"cannot write to {self.folder} ({error.strerror}). Choose another --output."
            ) from None


def _case_record(result: Measured) -> dict[str, Any]:
    case, system = result.case, result.case.system
    settings = system.settings
    return {
        "name": case.name,
        "model": settings.model,
        "stages": system.stages,
        "cut": result.cut,
        "emulated": system.emulation,
        # No other option is kept: one might hold a secret.
        "dtype": settings.dtype,
        "max_num_seqs": settings.max_num_seqs,
        "activations": settings.activations,
        "speculate": settings.speculate,
        "draft_model": settings.draft_model,
        "steps_in_flight": case.depth,
        "link": case.link,
        "workload": {
            name: getattr(case.workload, name) for name in ("prompts", "requests", "tokens")
        },
        "error": result.error,
        "figures": figures(result.runs),
        "busy_shares": busy_shares(result.runs),
        "peak_bytes": peak_bytes(result.runs),
        "bound_tokens_per_s": _bound(result),
        "estimated_tokens_per_s": result.estimate,
        "runs": result.runs,
    }
