"""A batch's status as a picture."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from p2p.batch.folders import Batch
from p2p.batch.status.summary import Status
from p2p.errors import P2PError

_POINTS = 120
_BLUE, _GREY, _RED = "#1f6fb2", "#d5d9dd", "#c8553d"


def draw(batch: Batch, status: Status, path: Path) -> None:
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    figure.suptitle(batch.folder.name, parse_math=False)
    rows, speed, parts = figure.subplots(3)
    _over_time(rows, speed, _histories(batch, status), status.rows)
    _by_part(parts, status)
    for axes, title in (
        (rows, "Rows finished"),
        (speed, "Completion tokens per second"),
        (parts, "Rows of each part"),
    ):
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(EngFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=110, format=path.suffix[1:] or "png")
    except OSError as error:
        raise P2PError(f"cannot write {path}: {error.strerror}.") from None
    except ValueError:
        raise P2PError(f"cannot draw {path}. End its name with .png, .svg or .pdf.") from None


def _histories(batch: Batch, status: Status) -> list[np.ndarray]:
    histories = []
    for part in status.parts:
        with suppress(P2PError):  # the status names the file
            if (progress := batch.progress(part.part)) and progress.history:
                histories.append(np.array(progress.history, float))
    return histories


def _over_time(rows: Axes, speed: Axes, histories: list[np.ndarray], total: int) -> None:
    rows.axhline(total, color=_GREY, linestyle="--")
    start = min((each[0, 0] for each in histories), default=0)
    span = max((each[-1, 0] for each in histories), default=0) - start
    if span <= 0:
        return
    unit, name = (
        (3600, "hours") if span > 7200 else (60, "minutes") if span > 120 else (1, "seconds")
    )
    times = np.linspace(0, span, _POINTS)
    finished, tokens = (
        sum(np.interp(times + start, each[:, 0], each[:, column]) for each in histories)
        for column in (1, 2)
    )
    rows.plot(times / unit, finished, color=_BLUE)
    speed.stairs(np.diff(tokens) / np.diff(times), times / unit, color=_BLUE, fill=True)
    for axes in (rows, speed):
        axes.set(xlim=(0, span / unit), xlabel=f"{name} since the first request")


def _by_part(axes: Axes, status: Status) -> None:
    half = 0.4 if len(status.parts) <= 100 else 0.5
    edges = [part.part + side for part in status.parts for side in (-half, half)]
    for label, colour, heights in (
        ("to do", _GREY, [part.rows for part in status.parts]),
        ("failed", _RED, [part.finished for part in status.parts]),
        ("succeeded", _BLUE, [part.succeeded for part in status.parts]),
    ):
        # One outline with gaps, since thousands of bars are slow to draw.
        steps = [step for height in heights for step in (height, 0)][:-1]
        axes.stairs(steps, edges, fill=True, color=colour, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("part")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, frameon=False, reverse=True)
