"""`export`."""

import datetime
import json
import os
import shutil
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from p2p.batch.export import export
from p2p.deploy.cluster.replica import P2P
from tests.support.hub import serve_hub
from tests.support.ranks import ROOT


@pytest.mark.parametrize("stored", ["parquet", "jsonl"])
def test_responses_join_their_rows_in_the_inputs_order(project, stored):
    prompts = ["[sleep 0.1] late", "[status 400]", "[length] 日本\u2028語", *"abcdefg"]
    made = project(prompts, num_data_shards=2, output_format=stored).created()
    made.work(1)
    assert "5 rows are unfinished" in made.does("export")
    assert pq.read_metadata(made.run / "export.parquet").num_rows == 5

    made.work(0)
    printed = made.does("export")
    assert "9 answered and 1 failed" in printed
    assert "unfinished" not in printed
    rows, table = made.exported(), pq.read_table(made.run / "export.parquet").to_pylist()
    for each in (rows, table):
        assert [{key: row[key] for key in ("id", "prompt")} for row in each] == made.rows
        assert [row["response_text"] for row in each] == [
            None if "400" in prompt else f"echo: {prompt}" for prompt in prompts
        ]
        assert [row["finish_reason"] for row in each[:3]] == ["stop", None, "length"]
        assert "the stand-in refuses" in str(each[1]["error"])
    assert json.loads(table[0]["response"]) == rows[0]["response"]
    assert rows[0]["response"]["usage"]["completion_tokens"] == rows[0]["completion_tokens"] == 4


def test_one_schema_holds_whatever_the_first_rows_lack(project, monkeypatch):
    monkeypatch.setattr(export, "_INPUT_BYTES", 1)
    early = {"prompt": "[status 400]", "score": None, "size": 1, "mixed": 1, "meta": {}, "none": {}}
    late = {"prompt": "x", "score": 0.5, "size": 1.5, "mixed": "one", "meta": {"a": [1]}}
    late |= {"response": "mine", "input_response": "also mine", "huge": 10**30}
    late["deep"] = json.loads("[" * 60 + "]" * 60)
    made = project([early, early, late, late], input_column_name="prompt").created()
    made.work()
    made.does("export")
    table = pq.read_table(made.run / "export.parquet")
    assert table.select(["score", "size", "mixed", "meta", "none", "huge"]).to_pylist()[1:3] == [
        {"score": None, "size": 1, "mixed": "1", "meta": {"a": None}, "none": "{}", "huge": None},
        {"score": 0.5, "size": 1.5, "mixed": '"one"', "meta": {"a": [1]}, "none": None}
        | {"huge": str(10**30)},
    ]
    assert table["input_input_response"].to_pylist() == [None, None, "mine", "mine"]
    assert table["response_text"].to_pylist() == [None, None, "echo: x", "echo: x"]
    assert all(list(row) == table.column_names for row in made.exported())


def test_a_tables_times_and_bytes_are_kept(project):
    made = project(dataset_path="in.parquet")
    row = {"id": 7, "messages": [{"role": "user", "content": "hi"}], "raw": b"\xff"}
    row["at"] = datetime.datetime(2020, 1, 2, 3, 4)
    pq.write_table(pa.Table.from_pylist([row]), made.folder / "in.parquet")
    made.created().work()
    made.does("export")
    [exported] = pq.read_table(made.run / "export.parquet").to_pylist()
    assert exported.items() >= (row | {"row_id": "7", "response_text": "echo: hi"}).items()
    assert made.exported()[0]["at"] == "2020-01-02T03:04:00"


def test_export_spoils_neither_input_nor_results_and_gives_no_stale_answer(project):
    made = project().created()
    assert "6 rows are unfinished" in made.does("export")
    assert "lies in the input" in made.refuses("export", "--output", made.data)
    assert "among the run's results" in made.refuses("export", "-o", made.run / "results/a.parquet")
    assert "--format" in made.refuses("export", "--output", made.folder / "a.csv")
    assert "Leave out the input flags" in made.refuses("export", "--input", made.data)
    made.work()
    made.data.write_text(made.data.read_text().replace("question 1", "other"))
    assert [row["id"] for row in made.exported()] == ["r0", "r2", "r3", "r4", "r5"]
    assert made.status()["succeeded"] == 5 and made.parts() != ["done"]
    assert not [*made.run.glob(".*.tmp")]


def test_the_example_of_several_turns_runs_from_its_config(project, server):
    made = project()
    example = ROOT / "examples/batch/judge"
    shutil.copytree(example, made.folder, dirs_exist_ok=True)
    config = yaml.safe_load((example / "config.yaml").read_text())
    config |= {"engine_args": None, "api_base_url": server.base_url}
    made.config.write_text(yaml.safe_dump(config))
    made.created().work()
    outputs = [row["function_output"] for row in made.exported()]
    assert (
        outputs
        == [{"answer": "echo: That is wrong. Try again.", "accepted": False, "tries": 3}] * 5
    )
    assert {body["messages"][0]["content"] for body in server.seen} == {config["system"]}


def test_a_run_whose_jobs_are_offline_is_uploaded_all_the_same(project, tmp_path):
    made = project().created()
    made.work()
    words = ["batch", "export", "--run-dir", made.run, "--push-to-hub", "me/answers"]
    with serve_hub(tmp_path / "hub") as hub:
        env = os.environ | hub.env(tmp_path / "home")
        done = subprocess.run([*P2P, *words], env=env, capture_output=True, text=True)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
        uploaded = hub.read("datasets/me/answers", "data/train.parquet")
    assert uploaded == (made.run / "export.parquet").read_bytes()
