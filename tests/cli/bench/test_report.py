"""The tables, the JSON and the plots."""

import json

import pytest
from matplotlib.colors import to_rgba
from matplotlib.image import imread

from p2p.cli.bench import plot
from p2p.cli.bench.cases import Case, Measured, System
from p2p.cli.bench.report import Outcome, Report, outcome_row
from p2p.cli.bench.runs import Spread, Workload
from p2p.errors import P2PError
from p2p.settings import Settings
from tests.cli.bench.made_up import ALONE, FAR, measured


@pytest.fixture
def report(tmp_path):
    ring = measured(FAR, 100, 400, 200, busy_s=[2, 3], wire_bytes=[1_100_000, 100_000])
    ring.cut = (17, 13)
    failed = Measured(Case(ALONE, Workload()), error="out of order.")
    outcomes = [
        Outcome(name="a", case="Met", goal=2, measured=Spread(2.5, 2, 3), note="one | two"),
        Outcome(name="b", case="Missed", goal=0.7, at_most=True, measured=Spread(0.8, 0.8, 0.8)),
        Outcome(name="c", case="Failed", goal=1),
    ]
    return Report(tmp_path / "results", "model", 3, [ring, failed], outcomes)


def cells(text, start):
    [line] = [line for line in text.splitlines() if line.startswith(f"| {start}")]
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_the_table_has_medians_with_their_range_and_no_empty_column(report):
    assert dict(zip(cells(report.text(), "System"), cells(report.text(), "ring"), strict=True)) == {
        "System": "ring",
        "Cut": "17,13",
        "Link": "100 ms, 100 Mbit/s",
        "Requests": "256 short",
        "Tokens/s (range)": "200 (100 to 400)",
        "First token, ms": "250",
        "Token, ms": "20.0",
        "p99": "50.0",
        "Tokens a trip": "1.00",
        "Bytes a token": "1,200",
        "Busy, %": "50 75",
    }
    assert "failed" in cells(report.text(), "alone")
    assert "alone; 256 short: out of order." in report.text()


def test_each_target_says_whether_it_is_met(report):
    assert cells(report.text(), "Met") == ["Met", "≥ 2", "2.50 (2.00 to 3.00)", "yes", "one / two"]
    assert cells(report.text(), "Missed")[1:4] == ["≤ 0.7", "0.80", "no"]
    assert cells(report.text(), "Failed")[2:4] == ["failed", "no"]


@pytest.mark.parametrize(("value", "shown"), [(0.897, "0.897"), (0.8999, "0.8999"), (0.9, "0.90")])
def test_a_narrow_miss_is_not_rounded_to_the_goal(value, shown):
    outcome = Outcome(name="", case="", goal=0.9, measured=Spread.of([value]))
    assert outcome_row(outcome)[2] == shown


def test_the_json_has_a_version_and_every_run(report):
    report.save()
    record = json.loads((report.folder / "results.json").read_text())
    assert (record["format"], record["version"]) == ("p2p-bench", 1)
    ring, failed = record["cases"]
    assert [run["elapsed_s"] for run in ring["runs"]] == [8, 2, 4]
    assert ring["figures"]["tokens_per_s"] == {"median": 200, "least": 100, "most": 400}
    assert (ring["link"]["rtt_ms"], ring["emulated"], failed["error"]) == (
        100,
        None,
        "out of order.",
    )
    assert [target["met"] for target in record["targets"]] == [True, False, False]


def test_engine_options_and_keys_stay_out_of_the_files(tmp_path):
    settings = Settings(iroh_seed=987654321, engine_args={"hf_token": "987654321"})
    Report(tmp_path, "model", 1, [measured(Case(System("", settings), Workload()), 1)]).save()
    assert [path.name for path in tmp_path.iterdir() if "987654321" in path.read_text()] == []


def test_a_folder_that_cannot_be_made_is_named(report):
    report.folder.write_text("a file")
    with pytest.raises(P2PError, match=r"cannot write to .*results .* --output"):
        report.save()


def test_plots_show_a_miss_in_a_colour_of_its_own(report, tmp_path):
    def has(name, colour):
        return (abs(imread(tmp_path / name) - to_rgba(colour)) < 0.01).all(-1).any()

    plot.draw_cases(report.results, tmp_path / "cases.png")
    plot.draw_targets(report.outcomes, report.results, tmp_path / "missed.png")
    plot.draw_targets(report.outcomes[:1], [], tmp_path / "met.png")
    assert has("cases.png", plot._OURS)
    assert has("missed.png", plot._MISSED)
    assert not has("met.png", plot._MISSED)
