"""`export` and `status` on the output folder of `batch run`."""

import json
import random
import shutil
import signal

import pyarrow.parquet as pq
import pytest

from p2p.batch.export import export as joining
from p2p.batch.export import sorting, stored
from p2p.cli.main import main
from tests.batch.worker.rig import numbered
from tests.support.ranks import ROOT
from tests.support.serving import eventually


@pytest.fixture
def status(rig, capfd):
    def look(*flags):
        assert main(["batch", "status", "--run-dir", str(rig.out), *flags]) == 0
        printed = capfd.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return look


def pairs(rows):
    return [(row["prompt"], row["response_text"]) for row in rows]


def echoed(prompts):
    return [(prompt, f"echo: {prompt}") for prompt in prompts]


def test_an_answer_to_a_row_that_has_changed_is_never_current(either, export, status):
    either.write(["a", "b", "c"])
    either.batch()
    assert status("--json")["states"] == {"done": 1}
    either.write(["a", "B", "c", "d"])
    assert pairs(export.lines()) == echoed("ac")
    assert "2 rows are unfinished" in export.said and "Left out 1 results" in export.said
    assert "2 of 4" in status() and "run `p2p batch run`" in status()
    either.batch()
    assert pairs(export.lines()) == echoed("aBcd") and "4 of 4" in status()


def test_answers_follow_their_rows_through_a_shuffle(either, export, monkeypatch):
    for module, name in (
        *((sorting, name) for name in ("_RUN_BYTES", "_MERGED_BYTES")),
        (stored, "_BYTES"),
    ):
        monkeypatch.setattr(module, name, 20_000)
    monkeypatch.setattr(sorting, "_PIECE_BYTES", 3000)
    monkeypatch.setattr(joining, "_INPUT_BYTES", 200)
    prompts = numbered(300)
    either.input.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    for rank in range(2):
        either.batch("--rank", rank, "--num-workers", 2, "--n", 2)
    random.Random(0).shuffle(prompts)
    either.input.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    rows = export.table().to_pylist()
    assert pairs(rows[::2]) == pairs(rows[1::2]) == echoed(prompts)
    assert [row["row_id"] for row in rows[::2]] == [str(number) for number in range(300)]


def test_replicas_are_told_apart_and_a_rank_that_never_ran_is_missed(either, export, status):
    either.write(["a", "b"])
    for rank in (2, 0):
        either.batch("--rank", rank, "--num-workers", 3, "--replicate")
    rows = export.lines()
    assert pairs(rows) == echoed("aabb") and [row["worker_rank"] for row in rows] == [0, 2, 0, 2]
    assert "2 rows are unfinished" in export.said
    assert "4 of 6" in status() and "2 done, 1 not started" in status()


def test_a_worker_is_watched_and_exported_while_it_runs(either, export, status):
    either.write(["a", "[hang]", "c"])
    worker = either.spawn()
    eventually(lambda: either.progress() and either.progress().succeeded == 2, 60)
    [part] = status("--json")["parts"]
    assert (part["state"], part["job"]) == ("running", str(worker.process.pid))
    assert pairs(export.lines()) == echoed("ac")
    worker.process.send_signal(signal.SIGKILL)
    worker.process.wait()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("p2p.locks.SILENT_BEATS", 0)
        assert status("--json")["states"] == {"killed": 1}


def test_status_gives_a_workers_crash_and_draws(rig, status):
    rig.write(["a"])
    rig.server.behaviour.key = "secret"
    rig.batch("--max-retries", 0, code=1)
    assert "1 crashed" in (text := status("--plot", "plot.svg")) and "turns requests away" in text
    assert (rig.folder / "plot.svg").exists()


def test_the_input_is_found_from_anywhere_and_after_it_has_gone(either, export, monkeypatch):
    either.input.write_text('{"key": "k", "text": "a"}\n')
    (either.folder / "udf.py").write_text(
        "def ask(row, api_key, mark):\n    return row | {'prompt': row['text'] + mark}"
    )
    arguments = ["--udf", "udf.py:ask", "--udf-kwargs", '{"api_key": "hunter22", "mark": "?"}']
    either.batch("-i", "in.jsonl", "--id-column", "key", *arguments)
    kept = [path.read_bytes() for path in either.out.rglob("*") if path.is_file()]
    assert b"hunter22" not in b"".join(kept)
    assert "give the same here" in export.call(code=1)
    (elsewhere := either.folder / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    arguments[1] = "../udf.py:ask"
    export.call(*arguments)
    assert pq.read_table(either.folder / "out-export.parquet")["row_id"].to_pylist() == ["k"]

    either.input.rename(elsewhere / "moved.jsonl")
    if either.format == "parquet":  # It keeps no copy.
        assert "does not exist" in export.call(*arguments, code=1)
        arguments += ["--input", "moved.jsonl"]
    assert export.lines(*arguments)[0]["response_text"] == "echo: a?"
    assert "another id column" in export.call(*arguments, "--id-column", "text", code=1)


def test_an_export_replaces_neither_input_nor_results(either, export):
    either.write(["a"])
    either.batch()
    assert "lies in the input" in export.call("-o", either.input, code=1)
    for name in ("results.jsonl", "input.jsonl", ".p2p/a.jsonl"):
        assert "among the results" in export.call("-o", either.out / name, code=1)
    export.call("-o", either.out / "a.parquet", code=int(either.format == "parquet"))
    assert f"Did you mean {either.out}?" in export.call("--run-dir", either.folder, code=1)


@pytest.mark.parametrize(("kind", "finished"), [("jsonl", 3), ("parquet", 4)])
def test_a_folder_of_version_1_reports_and_exports(rig, export, status, kind, finished):
    stored = ROOT / "tests/stored/v1"
    shutil.copytree(stored / f"batch-{kind}", rig.out)
    assert " of 6 " in status() and "1 killed" in status()
    flags = []
    if kind == "parquet":
        assert "batch.jsonl does not exist" in export.call(code=1)
        flags = ["--input", stored / "batch.jsonl"]
    rows = export.lines(*flags)
    assert [row["row_id"] for row in rows] == [f"r{number}" for number in range(finished)]
    assert [row["response_text"] for row in rows[:3]] == ["echo: one", None, "echo: three é"]
    rig.input.write_text((stored / "batch.jsonl").read_text().replace("one", "uno"))
    assert "the input changed" in export.call("--input", rig.input, code=1)
