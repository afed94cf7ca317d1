"""`create`, and what a run's folder lets change afterwards."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from p2p.batch.runs import fixed
from p2p.batch.runs.folder import Run
from p2p.errors import P2PError

UDF = "def same(row, **others):\n    return row\n"
# `submit` has checked all that it can by the time that it asks for the queue.
ACCEPTED = "squeue is not on the PATH"


def test_the_job_script_is_as_recorded(project, tmp_path):
    made = project(
        name="it's $HOME 100%",
        job_name="score",
        partition="gpu",
        account="a b",
        qos="long",
        time_limit="1-00:00:00",
        cpus_per_node=8,
        memory_per_node=0,
        gres_per_node="gpu:h100:4",
        num_nodes_per_inference_server=2,
        additional_sbatch_args={
            "--exclude": "n[1-2]",
            "exclusive": None,
            "dependency": "afterok:7",
        },
        env_vars={"NOTE": 'say "$x"'},
    ).created()
    script = (made.run / "job.sbatch").read_text()
    general = script.replace(str(tmp_path), "/TMP").replace(sys.executable, "PYTHON")
    assert general == Path(__file__).with_name("job.sbatch").read_text()


@pytest.mark.parametrize(
    ("limit", "warning"), [(None, "@120"), ("0", "@120"), ("10", "@60"), ("5", "@30"), ("2", None)]
)
def test_the_warning_leaves_a_short_job_time_to_work(project, limit, warning):
    script = (project(time_limit=limit).created().run / "job.sbatch").read_text()
    assert f"--signal=B:USR1{warning}\n" in script if warning else "--signal" not in script


def test_a_run_keeps_copies_and_needs_no_original(project, monkeypatch):
    made = project(20, apply_udf="same", num_inference_servers=2, output_path="answers")
    (made.folder / "udf.py").write_text(UDF)
    made.config.write_text("# mine\n" + made.config.read_text())
    assert "5 rows in 2 parts" in made.does("create", "--num-samples", 5)
    assert (made.run / "config.yaml").read_bytes() == made.config.read_bytes()
    assert all((made.run / name).is_dir() for name in ("logs/client", "logs/server", "progress"))

    made.config.unlink()
    (made.folder / "udf.py").unlink()
    monkeypatch.chdir("/")
    made.config = made.run / "config.yaml"
    made.does("validate")
    made.work()
    sample = (made.run / "input_sampled.jsonl").read_text().splitlines()
    assert [row["id"] for row in made.exported()] == [json.loads(line)["id"] for line in sample]
    assert list((made.folder / "answers").glob("*.parquet"))


def test_create_overwrites_no_run_and_shares_no_output(project):
    made = project(output_path="answers").created()
    assert "exists already" in made.refuses("create")
    first, made.run = made.run, made.folder / "second"
    assert f"belongs to the run {first}" in made.refuses("create")
    shutil.copytree(first, made.run)
    assert f"holds the results of {first}" in made.refuses("submit")
    shutil.rmtree(first)
    assert ACCEPTED in made.refuses("submit")


def test_nothing_is_written_where_it_would_be_read_as_input(project):
    made = project(dataset_path=".", dataset_type="parquet")
    assert "--output is or lies in the input" in made.refuses("create")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": "other"}, "the model changed"),
        ({"api_type": "chat-completion"}, "the prompt changed"),
        ({"completions_kwargs": {"temperature": 1}}, "the request values changed"),
        ({"apply_udf_kwargs": {"a": 1}}, "the user function changed"),
        ({"inference_server_command": "vllm serve b"}, "the server's command changed"),
        ({"inference_server_command": "vllm serve a --chat-template=t"}, "--chat-template (from"),
        ({"output_format": "jsonl"}, "the output_format (from parquet to jsonl) changed"),
        ({"output_path": "elsewhere"}, "output_path changed"),
        ({"num_data_shards": 3}, "the run has 2 parts"),
        ({"env_vars": {"HF_TOKEN": "x"}}, "secret"),
        ({"inference_server_command": "x --api-key y"}, "secret"),
        ({"num_inference_servers": 5, "time_limit": "30", "gres_per_node": "gpu:8"}, ACCEPTED),
        ({"num_nodes_per_inference_server": 2, "max_connections": 7}, ACCEPTED),
        ({"inference_server_command": "vllm serve 'a' --max-model-len 9"}, ACCEPTED),
    ],
)
def test_a_resume_may_change_resources_and_nothing_that_decides_answers(project, settings, named):
    made = project(
        apply_udf="same", num_inference_servers=2, inference_server_command="vllm serve a"
    )
    (made.folder / "udf.py").write_text(UDF)
    made.created().edit(**settings)
    assert named in made.refuses("submit")


def test_an_edited_function_or_neighbour_is_refused_until_it_is_put_back(project):
    made = project(apply_udf="same")
    (made.folder / "udf.py").write_text(f"import words\n{UDF}")
    (made.folder / "words.py").write_text("KIND = 'others'")
    made.created()
    (made.folder / "words.py").unlink()
    for name, named in (("udf.py", "user function"), ("words.py", "user function's words.py")):
        text = (path := made.run / name).read_text()
        path.write_text(text.replace("others", "rest"))
        assert f"the {named} changed" in made.refuses("submit")
        path.write_text(text)
        assert ACCEPTED in made.refuses("submit")


def test_other_weights_under_the_same_name_are_refused(project, smol, gpt2):
    made = project(api_base_url=None, model="weights")
    (made.folder / "weights").symlink_to(smol)
    made.created().edit(engine_args={"max-model-len": 99}, num_nodes_per_inference_server=2)
    assert ACCEPTED in made.refuses("submit")
    (made.folder / "weights").unlink()
    (made.folder / "weights").symlink_to(gpt2)
    assert "the model's weights" in made.refuses("submit")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"engine_args": {"override-generation-config": {"top_k": 1}}}, "--override-generation"),
        ({"engine_args": {"default_chat_template_kwargs": {"a": 1}}}, "--default-chat-template"),
        ({"engine_args": {"dtype": "float16"}}, "--dtype (from the default to float16)"),
        ({"engine_args": {"kv-cache-dtype": "fp8"}}, "--kv-cache-dtype"),
        ({"engine_args": {"activations": "int8"}}, "--activations"),
        ({"engine_args": {"quantization": "awq"}}, "--quantization"),
        ({"env_vars": {"P2P_DTYPE": "float16"}}, "--dtype (from the default to float16)"),
    ],
)
def test_a_setting_that_decides_answers_is_refused_by_name(project, smol, edit, named):
    made = project(api_base_url=None, model=str(smol))
    made.created().edit(**edit)
    run = Run.open(made.run)
    with run.config().as_in_a_job(), pytest.raises(P2PError, match=re.escape(named)):
        fixed.unchanged_rows(run, run.config())


@pytest.mark.system
def test_a_run_works_on_a_file_system_with_no_locks(project):
    made = project().created()
    made.work()
    calls, strace = made.folder / "calls", shutil.which("strace", path=os.defpath)
    without = [strace, "-fo", calls, "-e", "trace=flock,fcntl", "-e", "inject=flock:error=524"]

    def run(*words):
        command = [*without, sys.executable, "-m", "p2p", "batch", *words, "--run-dir", made.run]
        return subprocess.run(command, capture_output=True, text=True)

    assert ACCEPTED in run("submit").stderr and "INJECTED" in calls.read_text()
    assert run("export", "--output", made.folder / "all.jsonl").returncode == 0
    assert "F_SETLK" not in calls.read_text()


@pytest.mark.parametrize("command", ["submit", "status", "cancel", "export"])
def test_a_folder_that_is_no_run_or_a_newer_one_is_refused(project, command):
    made = project()
    assert "is not a run's folder" in made.refuses(command)
    (made.created().run / "run.json").write_text('{"version": 3, "rows": "other"}')
    assert "newer p2p-vllm" in made.refuses(command)
