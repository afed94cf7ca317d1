"""A benchmark's results as pictures."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from p2p.cli.bench import report
from p2p.cli.bench.cases import Case, Measured
from p2p.cli.bench.report import Outcome
from p2p.cli.bench.runs import Spread

_OURS, _BASELINE, _MISSED = "#1f6fb2", "#9aa3ab", "#c8553d"
_FONT_SIZE = 8
_DPI = 110
_LONGEST = 2.5  # times its target: a longer bar would leave the others too short to read


def draw_cases(results: Sequence[Measured], path: Path) -> None:
    """A row for each case, and a panel for each figure."""
    figure = Figure(figsize=(16, 1.2 + 0.3 * len(results)), layout="constrained")
    rate, first, token, p99, sent, busy, memory = figure.subplots(1, 7, sharey=True)
    found = [report.figures(result.runs) for result in results]
    colours = [_colour(result) for result in results]
    for axes, name, title, scale in (
        (rate, "tokens_per_s", "Tokens per second", 1),
        (first, "first_token_s", "First token, ms", 1e3),
        (token, "token_s", "Token, median, ms", 1e3),
        (p99, "token_p99_s", "Token, p99, ms", 1e3),
        (sent, "bytes_per_token", "Bytes per token", 1),
    ):
        _bars(axes, title, [each.get(name) for each in found], colours, scale)
    for row, result in enumerate(results):
        for axes, stages in (
            (busy, [100 * share for share in report.busy_shares(result.runs)]),
            (memory, [peak / 1e6 for peak in report.peak_bytes(result.runs)]),
        ):
            for stage, value in enumerate(stages):
                height = 0.8 / len(stages)
                top = row - 0.4 + stage * height
                axes.barh(top, value, 0.85 * height, align="edge", color=colours[row])
    _dress(busy, "Busy, % by stage")
    _dress(memory, "Peak MB by stage")
    _label(rate, [str(result.case) for result in results])
    figure.savefig(path, dpi=_DPI)


def draw_targets(outcomes: Sequence[Outcome], results: Sequence[Measured], path: Path) -> None:
    """The systems side by side on 256 requests, and how each row stands to its target."""
    firsts: dict[Case, Measured] = {}
    for result in results:
        if result.case.workload.requests == 256 and not result.case.system.emulation:
            firsts.setdefault(result.case, result)
    peers = list(firsts.values())
    heights = [len(rows) + 2 for rows in (peers, outcomes) if rows]
    figure = Figure(figsize=(8.5, 0.22 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if peers:
        rates = [report.figures(result.runs).get("tokens_per_s") for result in peers]
        _bars(panels[0], "Tokens per second, 256 requests", rates, list(map(_colour, peers)))
        names = [(result.case.name, str(result.case.link or "")) for result in peers]
        _label(panels[0], ["; ".join(filter(None, name)) for name in names])
    colours = [_OURS if outcome.met else _MISSED for outcome in outcomes]
    texts = [f"{row[2].split()[0]}  ({row[1]})" for row in map(report.outcome_row, outcomes)]
    title = "Measured (target); a bar past the line meets it"
    _bars(panels[-1], title, map(_margin, outcomes), colours, texts=texts)
    panels[-1].set_xticks([])
    panels[-1].axvline(1, color="black", linewidth=0.8)
    _label(panels[-1], [outcome.case for outcome in outcomes])
    figure.savefig(path, dpi=_DPI)


def _margin(outcome: Outcome) -> Spread | None:
    if outcome.measured is None:
        return None
    values = (outcome.measured.least, outcome.measured.median, outcome.measured.most)
    if outcome.at_most:
        return Spread.of(outcome.goal / max(value, outcome.goal / _LONGEST) for value in values)
    return Spread.of(min(value / outcome.goal, _LONGEST) for value in values)


def _colour(result: Measured) -> str:
    case = result.case
    is_ours = case.system.kind == "ring" and case.system.stages > 1 and not case.lockstep
    return _OURS if is_ours else _BASELINE


def _bars(
    axes: Axes,
    title: str,
    spreads: Iterable[Spread | None],
    colours: Sequence[str],
    scale: float = 1,
    texts: Sequence[str] | None = None,
) -> None:
    for row, spread in enumerate(spreads):
        if spread is None:
            continue
        median, least, most = (scale * x for x in (spread.median, spread.least, spread.most))
        axes.barh(row, median, 0.7, color=colours[row])
        axes.plot([least, most], [row, row], color="black", linewidth=0.8)
        text = texts[row] if texts else report.number(median)
        axes.text(
            max(most, 1) if texts else most, row, f"  {text}", va="center", fontsize=_FONT_SIZE - 1
        )
    axes.margins(x=0.25)
    _dress(axes, title)


def _dress(axes: Axes, title: str) -> None:
    axes.set_title(title, fontsize=_FONT_SIZE + 1, loc="left")
    axes.tick_params(labelsize=_FONT_SIZE)
    axes.spines[["top", "right"]].set_visible(False)


def _label(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
