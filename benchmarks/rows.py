"""Measures rows of a table of targets, in groups that share their systems and their rounds."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from p2p.cli.bench.cases import Case, Measured
from p2p.cli.bench.lab import Lab
from p2p.cli.bench.report import Outcome, Report, outcome_row
from p2p.cli.bench.runs import Spread
from p2p.errors import P2PError
from p2p.logs import log

Verdict = tuple[Iterable[float], str]  # the figure in each round, and a note


@dataclass(frozen=True)
class Row:
    """`judge` is given the result of each of `cases`, then that of each of `beside`."""

    title: str
    goal: float
    judge: Callable[..., Verdict]
    cases: tuple[Case, ...] = ()
    beside: tuple[Case, ...] = ()  # for comparison: the row stands if one of these fails
    at_most: bool = False
    looks_back: bool = False  # it needs no rounds in common, and is given every result instead
    needs: Callable[[], None] = lambda: None  # fetches or makes what its cases run on


Group = Sequence[tuple[str, Row]]  # each row, after its target's name


def cases_to_run(groups: Sequence[Group]) -> list[list[Case]]:
    """Each group's cases, each once."""
    plan: list[list[Case]] = []
    for group in groups:
        earlier = {case for cases in plan for case in cases}
        wanted = (
            case
            for _, row in group
            for case in (*row.cases, *row.beside)
            if not (row.looks_back and case in earlier)
        )
        plan.append(list(dict.fromkeys(wanted)))
    return plan


def measure_rows(groups: Sequence[Group], lab: Lab, report: Report) -> None:
    plan = cases_to_run(groups)
    for _, row in itertools.chain(*groups):
        row.needs()
    for number, group in enumerate(groups):
        ahead = [case.system for cases in plan[number:] for case in cases]
        lab.keep_only({*ahead, *(system.cut_of for system in ahead if system.cut_of)})
        results = [Measured(case) for case in plan[number]]
        report.results += results
        lab.measure(results)
        for name, row in group:
            report.outcomes.append(outcome := _judge(name, row, report.results))
            report.save()
            log.info("%s: target %s, measured %s, met: %s. %s", *outcome_row(outcome))


def _judge(name: str, row: Row, results: Sequence[Measured]) -> Outcome:
    outcome = Outcome(name=name, case=row.title, goal=row.goal, at_most=row.at_most)
    latest = {result.case: result for result in results}
    if failed := [latest[case] for case in row.cases if latest[case].error]:
        outcome.note = f"{failed[0].case.name}: {failed[0].error}"
        return outcome
    given = latest if row.looks_back else (*row.cases, *row.beside)
    try:
        values, outcome.note = row.judge(*(latest[case] for case in given))
        outcome.measured = Spread.of(values)
    except P2PError as error:
        outcome.note = str(error)
    except Exception as error:  # the rows still to come took minutes to reach
        log.debug("%s failed", name, exc_info=True)
        outcome.note = repr(error)
    return outcome
