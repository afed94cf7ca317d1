"""Configs, `init` and `validate`."""

import json
import logging
import re
from pathlib import Path

import pytest
import yaml

from p2p.batch.runs.config import Config, load
from p2p.cli.main import main

OLDER_HIVE = r"""
job_name: "score"
partition: ""
qos: ""
cpus_per_node: 32
memory_per_node: "0"
gres_per_node: "gpu:h100:8"
time_limit: 24:00:00
additional_sbatch_args:
  # none yet
num_inference_servers: 3
num_nodes_per_inference_server: 2
num_data_shards:
pixi_manifest: "pixi.toml"
pixi_env: "cuda-sglang"
env_vars:
  NCCL_DEBUG: WARN
inference_server_command: >
  serve-it --rank=\$SLURM_NODEID
  --first=\${MASTER_NODE} --limits '{\"image\": 0}'
api_base_url: "http://localhost:64776/v1"
api_type: "chat-completion"
model: "org/model"
dataset_path: "saved"
use_load_from_disk: true
load_dataset_kwargs:
  keep_in_memory: false
apply_udf:
apply_udf_kwargs: {}
completions_kwargs:
  logit_bias: {7: -100}
max_connections: 50
"""


def test_the_template_has_every_key_and_needs_only_a_model_and_data(tmp_path, capsys):
    path = tmp_path / "config.yaml"
    assert main(["batch", "init", "--output", str(path)]) == 0
    assert yaml.safe_load(path.read_text()).keys() == Config.model_fields.keys()
    text = re.sub(r"(?m)^(model|dataset_path):", r"\1: some/name", path.read_text())
    path.write_text(text)
    assert load(path).server.flags == ("--tensor-parallel-size=auto",)

    assert main(["batch", "init", "--output", str(path)]) == 1
    assert "exists already" in capsys.readouterr().err
    assert path.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_older_inference_hive_config_loads(tmp_path, caplog, encoding):
    path = tmp_path / "hive.yaml"
    path.write_text(OLDER_HIVE, encoding, newline="\r\n")
    with caplog.at_level(logging.INFO, "p2p"):
        config = load(path)

    assert "pixi_manifest and pixi_env are not used" in caplog.text
    assert (config.time_limit, config.qos, config.gpus_per_node) == ("24:00:00", None, 8)
    assert config.env_vars == {"NCCL_DEBUG": "WARN", "HF_HUB_OFFLINE": "1"}
    assert config.server.command == (
        r"""serve-it --rank=\$SLURM_NODEID --first=\${MASTER_NODE} --limits '{"image": 0}'"""
    )
    data = config.data
    assert (data.kind, data.path) == ("hf-disk", str(tmp_path / "saved"))
    assert data.loader_arguments == {"keep_in_memory": False}
    assert data.request_values == {"logit_bias": {7: -100}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_conections": 5}, "Did you mean max_connections?"),
        ({"model": ""}, "model is not set"),
        ({"num_inference_servers": 0}, "num_inference_servers is 0"),
        ({"num_data_shards": 10_001}, "num_data_shards is 10001"),
        ({"time_limit": "a day"}, "HH:MM:SS"),
        ({"additional_sbatch_args": {"--time": "5"}}, "Use time_limit"),
        ({"api_base_url": None, "inference_server_command": "x"}, "where will the server"),
        ({"api_base_url": "localhost:80"}, "should look like http://"),
        ({"engine_args": {"dtype": "half"}}, "engine_args is for our own pipeline"),
        ({"use_load_from_disk": True, "dataset_type": "hf"}, "disagrees with dataset_type"),
        ({"input_column_name": "promt"}, "prompt"),
        ({"apply_udf": "f"}, "udf.py"),
        ({"output_path": "in.jsonl"}, "output_path is or lies in the input"),
        ({"api_base_url": None, "model": "not/cached"}, "not in the cache"),
    ],
)
@pytest.mark.parametrize("command", ["validate", "create"])
def test_a_bad_config_is_refused_and_nothing_is_made(project, command, settings, message):
    made = project(**settings)
    assert message in made.refuses(command)
    assert not made.run.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpu-memory-utilization": 90}, "less than or equal to 1"),
        ({"served-model-name": "x"}, "leave --served-model-name out"),
        ({"port": 80}, "set for each replica"),
    ],
)
def test_a_bad_engine_flag_is_refused_before_any_job(project, smol, flags, message):
    assert message in project(api_base_url=None, model=str(smol), engine_args=flags).refuses(
        "create"
    )


def test_engine_flags_of_ours_and_of_vllms_reach_the_pipeline(project, smol):
    flags = {"tp": 2, "max_model_len": 64, "enable-prefix-caching": False, "chat-template": "t"}
    made = project(api_base_url=None, model=str(smol), engine_args=flags)
    assert set(load(made.config).server.flags) == {
        *("--tensor-parallel-size=2", "--max-model-len=64"),
        *("--no-enable-prefix-caching", "--chat-template=t"),
    }


def test_validate_gives_the_line_of_each_bad_row(project, smol):
    rows = ["fine", "word " * 100, {"messages": None}, {"id": "r0", "prompt": "again"}]
    made = project(rows, api_base_url=None, model=str(smol), engine_args={"max-model-len": 64})
    printed = made.refuses("validate")
    assert re.findall(r"problem: .*? line (\d)", printed) == ["2", "3", "4"]
    assert "the model takes 64" in printed
    assert "3 of 4 rows would fail" in printed


@pytest.mark.parametrize("own", [True, False])
def test_without_a_flag_the_models_own_length_is_the_limit(project, gpt2, own):
    server = {"api_base_url": None} if own else {"inference_server_command": "serve-it"}
    made = project([[7] * 1023, [7] * 1024], model=str(gpt2), **server)
    assert "1 of 2 rows would fail" in made.refuses("validate")


def test_validate_prints_requests_as_sent_from_any_folder(project, monkeypatch):
    made = project(
        [{"text": "\x1b[2Jhello"}],
        apply_udf="ask",
        apply_udf_kwargs={"file": "task.txt"},
        completions_kwargs={"max_tokens": 5},
    )
    (made.folder / "task.txt").write_text("Rate: ")
    (made.folder / "udf.py").write_text(
        "def ask(row, file):\n    return row | {'prompt': open(file).read() + row['text']}\n"
    )
    monkeypatch.chdir("/")
    printed = made.does("validate")
    assert "\x1b" not in printed
    sample = json.loads(printed.splitlines()[1])
    assert sample == {"model": "stand-in", "prompt": "Rate: \x1b[2Jhello", "max_tokens": 5}
    assert Path.cwd() == Path("/")


KEY = "k3y-0f-mine"


@pytest.mark.parametrize(
    "settings",
    [
        {"inference_server_command": f"serve --api-key {KEY}"},
        {"inference_server_command": f"serve --hf_token='{KEY}'"},
        {"inference_server_command": f"VLLM_API_KEY={KEY} serve"},
        {"api_base_url": None, "engine_args": {"api-key": KEY}},
        {"api_base_url": f"http://me:{KEY}@localhost/v1"},
        {"env_vars": {"HF_TOKEN": KEY}},
        {"env_activation_command": f"export HF_TOKEN={KEY}"},
        {"dataset_kwargs": {"token": KEY}},
        {"completions_kwargs": {"extra_headers": {"Authorization": f"Bearer {KEY}"}}},
    ],
)
def test_a_secret_in_a_config_is_refused_and_not_shown(project, settings):
    made = project(**settings)
    printed = made.refuses("create")
    assert "secret" in printed
    assert KEY not in printed
    assert not made.run.exists()


@pytest.mark.parametrize("file", ["c.yaml", "udf.py"])
def test_a_secret_in_a_comment_is_refused(project, monkeypatch, file):
    monkeypatch.setenv("HF_TOKEN", KEY)
    made = project(apply_udf="same")
    (made.folder / "udf.py").write_text("def same(row):\n    return row\n")
    with (made.folder / file).open("a") as text:
        text.write(f"# was {KEY}\n")
    assert re.search(rf"{file} line \d holds a secret", made.refuses("create"))
    assert not made.run.exists()


def test_what_only_looks_like_a_secret_is_taken(project):
    made = project(
        inference_server_command='serve --api-key "$KEY" --eos-token x --max-num-batched-tokens 9',
        completions_kwargs={"max_tokens": 5, "extra_body": {"stop_token_ids": [2]}},
    )
    assert "6 rows" in made.does("create")
