"""A batch's status as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from p2p.batch.status.summary import Counts, Part, State, Status
from p2p.data.escaping import printable

_MAX_CAUSES = 10
_MAX_RANGES = 8
_MAX_TEXT = 400


def as_text(status: Status, is_run: bool, detailed: bool) -> str:
    lines = [f"{label:<10}{text}" for label, text in _summary(status)]
    table = _table(status.parts) if detailed else []
    for section in (_failures(status), _setbacks(status, is_run), table):
        lines += ["", *section] if section else []
    if advice := _advice(status, is_run):
        lines += ["", advice]
    return printable("\n".join(lines))


def ranges(numbers: Sequence[int]) -> str:
    """As in 0-3, 7."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    words = [f"{first}" if first == last else f"{first}-{last}" for first, last in spans]
    return ", ".join(words[:_MAX_RANGES] + ["..."] * (len(words) > _MAX_RANGES))


def _summary(status: Status) -> Iterator[tuple[str, str]]:
    yield "run", status.run
    for warning in status.warnings:
        yield "warning", warning
    states = [f"{count:,} {s}" for s in get_args(State) if (count := status.states.get(s))]
    yield "parts", ", ".join(states)
    yield "rows", f"{_progress(status)}, {status.failed:,} failed"
    if status.cut_off:
        share = status.cut_off / status.succeeded
        yield "cut off", f"{status.cut_off:,} ({share:.1%} of answers) ended at the length limit"
    yield "tokens", f"{status.prompt_tokens:,} prompt, {status.completion_tokens:,} completion"
    if "running" in status.states:
        tokens = f"{status.completion_tokens_per_s:,.0f} completion tokens/s"
        yield "speed", f"{status.rows_per_s:,.1f} rows/s, {tokens}"
    if status.seconds_left:
        hours = status.gpu_hours_left
        cost = f", {hours:,.1f} GPU-hours" if hours else ""
        yield "left", f"{_duration(status.seconds_left)} with every replica at work{cost}"


def _failures(status: Status) -> list[str]:
    lines = [
        f"{cause.rows:>9,}  {name.partition(':')[0]}, as in: {_short(cause.example)}"
        for name, cause in list(status.causes.items())[:_MAX_CAUSES]
    ]
    if len(status.causes) > _MAX_CAUSES:
        lines.append(f"{'':>9}  and {len(status.causes) - _MAX_CAUSES} more causes: see --json")
    return lines and ["Failed rows:", *lines]


def _setbacks(status: Status, is_run: bool) -> list[str]:
    by_error = defaultdict(list)
    for part in status.parts:
        if part.error:
            by_error[_short(part.error)].append(part.part)
    lines = [f"  part {ranges(parts)}: {error}" for error, parts in by_error.items()]
    logs = f" (see {status.run}/logs)" if is_run else ""
    return lines and [f"Jobs that ended badly{logs}:", *lines[:_MAX_CAUSES]]


def _table(parts: list[Part]) -> list[str]:
    rows = [("part", "state", "rows", "failed", "cut off", "rows/s", "tokens/s", "job", "")]
    rows += [
        (
            *(str(part.part), part.state, _progress(part), f"{part.failed:,}", f"{part.cut_off:,}"),
            *(f"{part.rows_per_s:,.1f}", f"{part.completion_tokens_per_s:,.0f}"),
            *(part.job or "", part.where or ""),
        )
        for part in parts
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "><>>>>>><"
    return [
        "  ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]


def _advice(status: Status, is_run: bool) -> str | None:
    command = "p2p batch submit" if is_run else "p2p batch run"
    if idle := [p.part for p in status.parts if not p.job and p.state not in ("done", "unknown")]:
        return f"No job for part {ranges(idle)}: run `{command}`."
    if status.failed and status.states.keys() == {"done"}:
        return f"`{command} --retry-failed` tries the failed rows again."
    return None


def _progress(counts: Counts) -> str:
    # Rounded down, so that 100% means all.
    share = counts.finished * 1000 // counts.rows / 10 if counts.rows else 100
    return f"{counts.finished:,} of {counts.rows:,} ({share:.1f}%)"


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return f"{seconds:.0f} s"
    return f"{minutes // 60:,} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."
