import json
import subprocess
from pathlib import Path

import pytest

from p2p.cli.main import main
from p2p.deploy.fleet import config
from p2p.deploy.fleet.home import Home
from p2p.deploy.fleet.launchers.places import Place, share_out
from p2p.deploy.fleet.metrics import FleetCollector
from p2p.deploy.fleet.overview import Status
from p2p.errors import P2PError

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"model": None}, "model is not set"),
        ({"model": "./missing"}, "model is ./missing"),
        ({"max_replica": 2}, "Did you mean max_replicas?"),
        ({"launcher": "k8s"}, "launcher is 'k8s'"),
        ({"min_replicas": 3, "max_replicas": 2}, "min_replicas is 3"),
        ({"max_replicas": 0}, "max_replicas is 0"),
        ({"name": "../other"}, "name is"),
        ({"stages": 3, "nodes": 2}, "nodes is 2"),
        ({"target_kv_use": 85}, "target_kv_use is 85"),
        ({"hold_timeout_s": float("inf")}, "hold_timeout_s is inf"),
        ({"time_limit": 10, "successor_lead_s": 600}, "successor_lead_s must be shorter"),
        ({"replica_urls": ["node1:8000"]}, "replica_urls"),
        ({"replica_urls": ["http://me:s3cret@node1"]}, "replica_urls"),
        ({"hf_token": "s3cret"}, "hf_token is not a key"),
        ({"env_vars": {"HF_TOKEN": "s3cret"}}, "HF_TOKEN is a secret"),
        ({"engine_args": {"api_key": "s3cret"}}, "engine_args: api_key"),
        ({"engine_args": {"port": 8001}}, "engine_args: port"),
        ({"engine_args": {"stages": 2}}, "own key stages"),
        ({"engine_args": {"max_model_len": "long"}}, "--max-model-len is 'long'"),
    ],
)
def test_a_bad_config_is_refused_by_its_key_before_anything_starts(fleets, capsys, keys, said):
    path = fleets.write(**keys)
    assert main(["fleet", "--config", str(path), "--port", "0"]) == 1
    error = capsys.readouterr().err
    assert said in error and "s3cret" not in error
    assert not any(home.replicas() for home in Home.all())


def test_a_status_of_a_newer_version_is_refused(fleets, capsys):
    path = fleets.write()
    assert main(["fleet", "status", "--config", str(path)]) == 1
    assert "no fleet has run" in capsys.readouterr().err
    Home.of(path, None).path.mkdir(parents=True)
    Home.of(path, None).status_file.write_text(json.dumps({"version": 2}))
    assert main(["fleet", "--config", str(path), "--port", "0"]) == 1
    assert "a newer p2p-vllm" in capsys.readouterr().err


def test_the_examples_load_and_every_key_and_metric_is_documented():
    local, slurm = (config.read(ROOT / f"examples/{n}.yaml") for n in ("fleet", "fleet-slurm"))
    assert local.flags == [] and local.policy.max_replicas == 2
    assert slurm.flags == ["--max-model-len=8192", "--tensor-parallel-size=2"]
    page = (ROOT / "docs/fleet.md").read_text()
    assert [key for key in config.Config.model_fields if f"`{key}`" not in page] == []
    page = (ROOT / "docs/fleet.md").read_text().replace("_total`", "`")
    status = Status(name="", model="", launcher="", fingerprint="", url="")
    assert [m.name for m in FleetCollector(status).collect() if f"`{m.name}`" not in page] == []


def node(name, gpus):
    return Place(name, tuple(map(str, range(gpus))), tuple(range(8)))


@pytest.mark.parametrize(
    ("nodes", "keys", "places"),
    [
        ([node(None, 0)], {}, ["core 0,1,2,3", "core 4,5,6,7"]),
        ([node(None, 8)], {}, ["GPU 0,1", "GPU 2,3"]),
        ([node(None, 2)], {}, ["GPU 0", "GPU 1"]),
        ([node(None, 1)], {}, ["GPU 0"]),
        ([node(None, 7)], {"tensor_parallel_size": 2}, ["GPU 0,1,2,3"]),
        ([node(None, 8)], {"tensor_parallel_size": "auto"}, ["GPU 0,1,2,3", "GPU 4,5,6,7"]),
        (
            [node("a", 4), node("b", 2)],
            {"max_replicas": 3},
            ["a GPU 0,1", "b GPU 0,1", "a GPU 2,3"],
        ),
    ],
)
def test_devices_are_shared_out_among_two_stage_replicas(nodes, keys, places):
    given = config.Config(**{"model": "m", "stages": 2, "max_replicas": 2} | keys)
    assert list(map(str, share_out(nodes, given))) == places


def test_too_few_gpus_are_refused_by_the_key_to_lower():
    with pytest.raises(P2PError, match="Lower stages or tensor_parallel_size"):
        share_out([node(None, 2)], config.Config(model="m", stages=2, tensor_parallel_size=2))
    with pytest.raises(P2PError, match=r"room for 1\. Lower min_replicas"):
        share_out([node(None, 1)], config.Config(model="m", min_replicas=2, max_replicas=2))


def test_a_replica_sees_only_its_own_gpus():
    command = Place(None, ("GPU-a", "GPU-b"), ()).confine(["printenv", "CUDA_VISIBLE_DEVICES"])
    assert subprocess.check_output(command) == b"GPU-a,GPU-b\n"
