"""A batch or fleet config is refused unless its server can start."""

import pytest
import yaml

from p2p.batch.runs import fixed, server_flags
from p2p.batch.runs.folder import Run
from p2p.deploy.fleet import config as fleet
from p2p.errors import P2PError

NEEDS_VLLM = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine_args": {"tensor-parallel-size": 8}}, "needs 8 GPUs, but only 4"),
        ({}, "--tensor-parallel-size 4 does not divide this model's heads"),
        ({"engine_args": {"lora-modules": ["a=b"]}}, "takes no LoRA adapters"),
        ({"engine_args": {"tp": 3, "stages": 2}}, "needs 6 GPUs"),
        ({"engine_args": {"data-parallel-size": 8}}, "needs 8 GPUs, but the node has 4"),
        ({"engine_args": {"dp": 2, "tp": 3}}, "needs 6 GPUs, at 3 for each replica"),
        ({"engine_args": {"dp": 2}}, "--tensor-parallel-size 2 does not divide"),
        ({"engine_args": {"dp": 2}, "num_nodes_per_inference_server": 2}, "shares out one node"),
        pytest.param(
            {"engine_args": {"tool_cal_parser": "x"}},
            "Did you mean --tool-call-parser?",
            marks=NEEDS_VLLM,
        ),
    ],
)
def test_validate_refuses_a_pipeline_that_could_not_start(project, smol, settings, message):
    made = project(api_base_url=None, model=str(smol), gres_per_node="gpu:4", **settings)
    assert message in made.refuses("validate")


def test_replicas_are_accepted_where_they_fit_and_their_number_may_change(project, smol):
    own = {"api_base_url": None, "model": str(smol), "engine_args": {"data_parallel_size": 4}}
    assert "no GPU and 2 cores" in project(name="b", cpus_per_node=2, **own).refuses("validate")
    made = project(gres_per_node="gpu:4", **own).created()
    made.edit(engine_args={"dp": "auto", "tp": 1})
    run = Run.open(made.run)
    server_flags.check_start(run.config())
    assert fixed.unchanged_rows(run, run.config())


def test_validate_holds_texts_to_an_embedders_own_limit(project, model):
    own = {"api_base_url": None, "model": str(model("minilm")), "api_type": "embedding"}
    assert "256" in project(["word " * 300], **own).refuses("validate")


def test_submit_checks_an_edited_config_again(project, smol):
    made = project(api_base_url=None, model=str(smol), gres_per_node="gpu:3").created()
    made.edit(gres_per_node=None, additional_sbatch_args={"gpus": 2})
    assert "2 does not divide" in made.refuses("submit")


def test_a_server_command_is_held_to_the_gpus_asked_for(project):
    line = "vllm serve m -tp 2 --data-parallel-size=4"
    settings = {"inference_server_command": line, "gres_per_node": "gpu:4"}
    assert "needs 8 GPUs, but a replica asks for 4" in project(**settings).refuses("validate")
    project(name="b", num_nodes_per_inference_server=2, **settings).does("validate")
    project(name="c", additional_sbatch_args={"exclusive": True}, **settings).does("validate")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": 2, "nodes": 1, "tensor_parallel_size": 4}, "needs 8 GPUs, but only 4"),
        pytest.param({"engine_args": {"headless": True}}, "has no server", marks=NEEDS_VLLM),
    ],
)
def test_a_fleet_makes_the_same_check(tmp_path, settings, message):
    path = tmp_path / "fleet.yaml"
    common = {"model": "/on/the/nodes", "launcher": "slurm", "gres_per_node": "gpu:4"}
    path.write_text(yaml.safe_dump(common | settings))
    with pytest.raises(P2PError, match=message):
        fleet.check_start(fleet.read(str(path)), str(path))
