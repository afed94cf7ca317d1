"""Configs as inference-hive's users write them today."""

import logging
import os
import shlex
import sys

import pytest

from p2p.batch.runs.config import load
from p2p.batch.runs.folder import Run
from tests.support import stand_in

CONFIG = r"""
job_name: "hive"
partition: ""
cpus_per_node: 2
memory_per_node:
gres_per_node: "gpu:1"
time_limit: "10:00"
pixi_manifest:
pixi_env:
env_activation_command: "source ./activate.sh"
env_vars:
  HF_HOME: "$SCRATCH/hub"
  TRACE: "${TOOLS}/job-$SLURM_JOB_NUM_NODES"
inference_server_command: >
  echo \$TRACE \$HF_HOME > seen && serve_it \
  --delay-s 0
    --port=$IH_PORT
api_base_url: "http://localhost:${IH_PORT}/v1"
base_port: 64000
num_workers: 4
api_type: "completion"
model: "stand-in"
dataset_path: "in.jsonl"
output_path: "$SCRATCH/answers"
max_connections: 50
"""


@pytest.fixture
def hive(project, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "my $scratch"))
    made = project()
    made.config.write_text(CONFIG)
    return made


@pytest.mark.slurm
def test_its_job_activates_expands_and_finds_the_port(slurm, hive, tmp_path, caplog, monkeypatch):
    server = shlex.join([sys.executable, stand_in.__file__])
    (hive.folder / "activate.sh").write_text(
        f'TOOLS=/tools; serve_it() {{ exec {server} "$@"; }}; export -f serve_it\n'
    )
    with caplog.at_level(logging.INFO, "p2p"):
        load(hive.config)
    assert "num_workers is not used" in caplog.text and "base_port is not used" in caplog.text
    hive.created().does("submit")
    slurm.wait_until_empty()

    scratch = tmp_path / "my $scratch"
    assert hive.parts() == ["done"], hive.logs()
    assert (hive.folder / "seen").read_text() == f"/tools/job-1 {scratch}/hub\n"
    assert list((scratch / "answers").rglob("*.parquet"))
    monkeypatch.delenv("SCRATCH")
    assert len(hive.exported()) == 6


def test_a_path_needs_its_variables(hive, monkeypatch):
    monkeypatch.delenv("SCRATCH")
    assert "output_path uses $SCRATCH, which is not set" in hive.refuses("create")


def test_a_variable_is_expanded_once_on_the_way_to_a_job(hive, monkeypatch):
    monkeypatch.setenv("HF_HOME", "/hub")
    hive.config.write_text(CONFIG.replace("$SCRATCH/hub", "$HF_HOME/mine"))
    config = load(hive.config)
    with config.as_in_a_job():
        assert os.environ["HF_HOME"] == "/hub/mine"
    with config.as_in_a_job(is_one=True):
        assert os.environ["HF_HOME"] == "/hub"


def test_a_secret_may_be_named_but_is_never_written(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "k3y-0f-mine")
    run = project(env_vars={"HF_TOKEN": "$MY_TOKEN"}).created().run
    assert not any(b"k3y" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert "would show that secret" in project(name="b", output_path="$MY_TOKEN").refuses("create")


def test_a_run_that_kept_no_variables_has_yaml_1_1_and_dollars_as_text(project):
    made = project().created()
    run = Run.open(made.run)
    run.record.variables = None
    with run.config_file.open("a") as file:
        file.write("output_path: $HOME\nenv_vars: {A: $HOME}\napply_udf_kwargs: {a: no, b: 010}")
    config = run.config()
    assert (config.output_path, config.environment({"HOME": "/"})["A"]) == ("$HOME", "$HOME")
    assert (config.apply_udf_kwargs, config.variables) == ({"a": False, "b": 8}, None)
