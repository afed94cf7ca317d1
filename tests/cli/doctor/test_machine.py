"""The checks of one machine. NVML is played by a stand-in, since the tests have no GPU."""

import os
import re
import shutil
import socket
from dataclasses import replace

import pytest
from huggingface_hub import constants

from p2p.cli.doctor import devices, versions
from p2p.cli.doctor.machine import check_machine
from p2p.cli.doctor.memory import check_memory
from p2p.node.weights import Weights, weigh
from p2p.settings import Settings
from p2p.shards.files import GIB
from p2p.shards.locate import locate
from tests.shards.conftest import cache, hub, shard  # noqa: F401
from tests.shards.weights import save_model
from tests.support.gpus import driver, gpus, uuid  # noqa: F401
from tests.support.relay import running_relay
from tests.transport.stages import seed_id

LAYER_BYTES, TABLE_BYTES, NORM_BYTES = 3 * 256, 256, 32
HEADS = {"num_attention_heads": 2, "hidden_size": 8, "max_position_embeddings": 64}


def check(**fields):
    """Each subject's findings, as they are printed. All that is not well must have a fix."""
    found = {}
    for finding in check_machine(Settings(**{"iroh_relay": "off"} | fields)):
        assert bool(finding.fix) == (finding.level in ("warning", "FAILED")), finding
        found[finding.subject] = found.get(finding.subject, "") + str(finding)
    return found


@pytest.fixture
def model(tmp_path):
    return str(save_model(tmp_path / "model", **HEADS))


@pytest.fixture
def cards(gpus, monkeypatch):  # noqa: F811
    """GPUs whose compilers go untried, since that takes seconds."""
    monkeypatch.setattr(devices.toolchain, "prepare", lambda: None)
    return gpus


def test_a_whole_model_and_its_shard_weigh_the_same(model, shard, tmp_path):  # noqa: F811
    shard(model, "--num-shards", 2, "--layers", "1,3", "--local-dir", tmp_path / "cut")
    whole = weigh(Settings(model=model, layers=(1, 3), dtype="float32"), 1, 2)
    assert whole.loaded_bytes == 3 * LAYER_BYTES + TABLE_BYTES + NORM_BYTES
    assert (whole.kv_bytes_per_token, whole.context, whole.missing_bytes) == (3 * 16 * 4, 64, 0)
    cut = weigh(Settings(model=str(tmp_path / "cut"), dtype="float32"), 1, 2)
    assert 0 < cut.loaded_bytes - whole.loaded_bytes < 2000  # the file's header
    assert cut.kv_bytes_per_token == whole.kv_bytes_per_token
    assert weigh(Settings(model=model, layers=(1, 3)), 1, 2).loaded_bytes == whole.loaded_bytes / 2

    found = check(model=str(tmp_path / "cut/shard_1"), world_size=2)
    assert re.match("FAILED .* is shard 1 of 2, but this is rank 0 of 2", found["model"])
    assert "memory" not in found and "disk" in found


@pytest.mark.filterwarnings("ignore:Not enough free disk")
def test_a_download_is_held_against_the_disk_until_it_is_done(model, hub, monkeypatch):  # noqa: F811
    hub.publish("me/tiny", model)
    full = shutil.disk_usage("/")._replace(free=100)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: full)
        found = check(model="me/tiny", world_size=2)
    assert re.match(r"FAILED .* 100 B free .* KiB to download\n.* CACHE_DIR", found["disk"])
    assert "the Hub accepts it" in found["token"]
    source = locate("me/tiny", 0, 2)
    source.prepare(source.split)
    assert "to download" not in check(model="me/tiny", world_size=2)["disk"]


def test_a_bad_token_fails_and_is_never_shown(hub, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    rejected = check()["token"]
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:1")
    unasked = check()["token"]
    assert re.match("FAILED .* rejects it", rejected) and re.match("warning .* reach", unasked)
    assert "sesame" not in rejected + unasked


def test_another_vllm_fails_and_another_tqdm_only_warns(monkeypatch):
    monkeypatch.setattr(versions, "requires", lambda _: ["vllm==0.1", "tqdm==0.1", "absent==1"])
    assert [each.level for each in versions.check_versions()] == ["FAILED", "warning", "FAILED"]


def test_a_port_in_use_and_a_relay_that_is_down_are_both_named():
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("", 0))
        found = check(iroh_port=taken.getsockname()[1], iroh_relay="http://127.0.0.1:1")
    assert re.match("FAILED .* already in use", found["port"])
    assert re.match("FAILED .* connection refused", found["relay"])


def test_a_relay_that_admits_only_listed_ids_is_tried_with_the_stages_own(monkeypatch):
    monkeypatch.setattr("p2p.transport.endpoint.RELAY_WAIT_S", 1)
    with running_relay(only_id=seed_id(1)) as url:
        assert check(iroh_relay=url, iroh_seed=1)["relay"].startswith("ok")
        monkeypatch.setattr("p2p.transport.endpoint.RELAY_WAIT_S", 0.1)
        assert "iroh cannot use it" in check(iroh_relay=url, iroh_seed=2)["relay"]


def test_default_relays_out_of_reach_only_warn_and_point_at_the_proxy(monkeypatch):
    monkeypatch.setattr("p2p.transport.endpoint.RELAY_WAIT_S", 0.1)
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    assert re.match("warning .*\n.* does not use your HTTP proxy", check(iroh_relay=None)["relay"])


def test_a_jobs_memory_limit_counts_and_not_the_machines(model, monkeypatch, tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("1024\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(devices, "CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert re.match("FAILED .* in 1.0 KiB do not fit", check(model=model, stages=2)["memory"])


def test_the_gpu_that_the_stage_would_take_is_the_one_checked(model, cards):
    cards("ls")
    assert check(model=model)["memory"].startswith("ok")
    assert check(model=model, local_rank=1)["memory"].startswith("FAILED")
    assert re.match("ok.*FAILED", check(model=model, stages=2)["memory"])
    wide = check(model=model, engine_args={"tensor_parallel_size": 2})
    assert wide["devices"].count("Card") == 2 and "in 200 B" in wide["memory"]
    assert "needs 4 GPUs" in check(engine_args={"tensor_parallel_size": 4})["devices"]
    for visible, said in (
        (f"{uuid(1)[:8]},{uuid(0)}", "100 B free"),
        (uuid(2, 2), "9.0 GiB free of 10.0 GiB"),
        ("2", "9.0 GiB free of 10.0 GiB"),
        ("7", "no GPU 7"),
        ("", "are hidden"),
    ):
        cards("lsm", CUDA_VISIBLE_DEVICES=visible)
        assert said in check()["devices"]


def test_a_driver_older_than_torchs_cuda_fails(cards):
    cards("l", FAKE_CUDA=11080)
    assert re.match("FAILED .* supports CUDA 11, and torch is built for", check()["devices"])


def test_a_missing_c_compiler_fails_and_a_missing_cpp_compiler_only_warns(gpus, tmp_path):  # noqa: F811
    gpus("l", PATH=tmp_path, TRITON_CACHE_DIR=tmp_path)
    assert re.match("FAILED .* no C compiler.*\n.* Install gcc", check()["compilers"])
    gpus("b", PATH=os.defpath, CXX="absent++")
    found = check()["compilers"]
    assert re.match(r"warning .* there is no absent\+\+ on the PATH\n", found)
    assert re.search("warning .* downloads kernels .*\n.* `vllm download-kernels`", found)


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {}, "ok .* about 82,739 tokens"),
        ({"context": 131_072}, {}, "warning .* may have 131,072\n.* --max-model-len auto"),
        ({"loaded_bytes": int(22.5 * GIB)}, {}, "warning .* next to nothing"),
        ({"loaded_bytes": 28 * GIB}, {}, "FAILED .* do not fit"),
        ({"loaded_bytes": 28 * GIB}, {"quantization": "fp8"}, "warning .* do not fit"),
        ({}, {"gpu_memory_utilization": 0.5}, "FAILED .* in 12.0 GiB do not fit"),
        ({}, {"gpu_memory_utilization": 0.99}, "FAILED .* asks for 23.8 GiB"),
    ],
)
def test_weights_and_one_request_are_held_against_a_gpu(changes, options, expected):
    card = devices.Device("Card", 24 * GIB, 23 * GIB, is_gpu=True)
    weights = replace(Weights("", 14 * GIB, 0, GIB // 10_240, 40_960, False), **changes)
    assert re.match(expected, str(check_memory([card], [weights], options)))
