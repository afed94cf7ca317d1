import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from p2p.batch.runs import config
from p2p.data.checks import check
from p2p.data.rows import Rows
from p2p.data.spec import Data

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments):
    return subprocess.check_output([sys.executable, script, *arguments], text=True)


@pytest.mark.parametrize(
    "example", sorted(EXAMPLES.glob("batch/*/config.yaml")), ids=lambda path: path.parent.name
)
def test_an_example_makes_requests_that_fit_its_model(example, tmp_path, smol):
    folder = shutil.copytree(example.parent, tmp_path / "example")
    if (folder / "build.py").exists():
        (folder / "requests.jsonl").write_text(run(folder / "build.py"))
    loaded = config.load(folder / "config.yaml")
    found = check(loaded.data, loaded.engine_flags["max-model-len"], str(smol))
    assert found.rows >= 5
    assert found.problems == []
    [note] = found.notes
    assert ("as it runs" if example.parent.name == "judge" else "The prompts have") in note


def test_the_analysis_counts_by_style(write):
    choice = {"message": {"content": "It is paris."}, "finish_reason": "length"}
    response = {
        "status_code": 200,
        "body": {"choices": [choice], "usage": {"completion_tokens": 4}},
    }
    results = [
        {"custom_id": "brief/france", "response": response, "error": None},
        {"custom_id": "brief/japan", "response": response, "error": None},
        {"custom_id": "teacher/japan", "response": None, "error": {"message": "no"}},
    ]
    table = run(EXAMPLES / "batch/batch_file/analyse.py", write(results)).splitlines()
    assert [" ".join(line.split()) for line in table[1:]] == [
        "brief 2 1 2 0 8",
        "teacher 1 0 0 1 0",
    ]


def test_a_prompt_file_of_generate_is_an_input_too():
    path = EXAMPLES / "prompts.jsonl"
    rows = {row.id: row.body for row in Rows(Data(str(path), "m")).requests()}
    assert rows["0"]["max_tokens"] == 24
    schema = json.loads(path.read_text().splitlines()[3])["json_schema"]
    assert rows["city"]["response_format"]["json_schema"]["schema"] == schema
