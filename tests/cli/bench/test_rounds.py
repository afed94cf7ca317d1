"""Which cases run, in which order, and what a failure costs."""

from types import SimpleNamespace

import pytest

from benchmarks import judges, targets
from benchmarks.rows import Row, cases_to_run, measure_rows
from p2p.cli.bench import systems
from p2p.cli.bench.cases import Case, Link, Measured, System
from p2p.cli.bench.lab import interleave
from p2p.cli.bench.report import Report
from p2p.cli.bench.running import cores_of
from p2p.cli.bench.runs import Workload
from p2p.errors import P2PError
from p2p.settings import Settings
from tests.cli.bench.made_up import ALONE, FAR, NEAR, RING, run

BROKEN = Case(ALONE, Workload())


def run_unless_broken(case, _workload):
    if case == BROKEN:
        raise P2PError("out of order.")
    return run(90 if case == FAR else 100)


def test_cases_take_turns_after_one_warm_up_that_is_not_kept():
    results, asked = [Measured(NEAR), Measured(FAR)], []
    interleave(results, 2, lambda case, load: asked.append((case, load.tokens)) or run(len(asked)))
    assert asked == [(NEAR, 8), (FAR, 8), (NEAR, 32), (FAR, 32), (NEAR, 32), (FAR, 32)]
    rates = [[round(each.tokens_per_s) for each in result.runs] for result in results]
    assert rates == [[3, 5], [4, 6]]


def test_a_failure_costs_only_the_rows_that_need_its_case(tmp_path):
    kept = []
    lab = SimpleNamespace(
        keep_only=kept.append, measure=lambda results: interleave(results, 3, run_unless_broken)
    )
    first = [
        ("needs", Row("", 1, judges.speed, (NEAR, BROKEN))),
        ("compares", Row("", 0.8, judges.speed, (FAR, NEAR), beside=(BROKEN,))),
        ("crashes", Row("", 1, lambda: 1 / 0)),
    ]
    second = [("later", Row("", 0.95, judges.speed, (FAR, NEAR)))]
    report = Report(tmp_path, "model", 3)
    measure_rows([first, second], lab, report)

    found = {
        each.name: (each.measured and each.measured.median, each.met) for each in report.outcomes
    }
    assert found == {
        "needs": (None, False),
        "compares": (pytest.approx(0.9), True),
        "crashes": (None, False),
        "later": (pytest.approx(0.9), False),
    }
    assert kept == [{RING, ALONE}, {RING}]
    assert "alone: out of order." in (tmp_path / "results.md").read_text()


@pytest.fixture(scope="module")
def project(smol):
    return targets.Targets(Settings(model=str(smol)), rounds=3, timeout_s=1)


def test_targets_share_their_cases(project):
    first, last = cases_to_run(project.groups(["distance", "stock", "speedup", "estimate"]))
    assert sorted(map(str, first)) == [
        "one process; 256 short",
        "ring of 2, lockstep; 256 short; 100 ms, 100 Mbit/s",
        "ring of 2; 256 short; 0 ms, 100 Mbit/s",
        "ring of 2; 256 short; 100 ms, 100 Mbit/s",
        "stock vLLM PP; 256 short; 100 ms, 100 Mbit/s",
    ]
    assert [case.workload.requests for case in last] == [1, 1]


def test_every_target_has_rows_and_emulated_ones_say_so(project, smol, monkeypatch):
    for name in ("MEDIUM_MODEL", "LARGE_MODEL"):
        monkeypatch.setattr(targets, name, str(smol))
    rows = [pair for group in project.groups(targets.NAMES) for pair in group]
    assert tuple(dict.fromkeys(name for name, _ in rows)) == targets.NAMES
    emulated = [row for _, row in rows if any(case.system.emulation for case in row.cases)]
    assert len(emulated) == 5
    assert all("emulated" in row.title and "emulated" in row.cases[0].name for row in emulated)


def test_baselines_get_the_rings_engine_options_but_not_its_speculation(smol):
    given = Settings(model=str(smol), dtype="float32", speculate="ngram", activations="int8")
    ring = systems.ring(systems.on_this_machine(given, requests=512))
    cases = systems.compare(ring, systems.BASELINES, [Link(0), Link(100)], [Workload()])
    others = {case.system for case in cases} - {ring}
    assert (len(cases), len(others)) == (10, 4)
    for other in others:
        assert (other.settings.dtype, other.settings.max_num_seqs) == ("float32", 512)
        assert (other.settings.speculate, other.settings.activations) == ("off", "exact")


def test_one_process_has_the_cores_of_the_first_stage():
    ring, alone = (System("", Settings(), stages, cores=2) for stages in (2, 1))
    assert cores_of(ring, [0, 2, 4, 6, 8]) == [(0, 2), (4, 6)]
    assert cores_of(alone, [0, 2, 4, 6, 8]) == [(0, 2)]
