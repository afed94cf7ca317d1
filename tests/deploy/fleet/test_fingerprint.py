"""What keeps a running replica from being adopted."""

from pathlib import Path

import pytest

from p2p.deploy.fleet.config import Config
from p2p.deploy.fleet.fingerprint import fingerprint

FILES = ("model/config.json", "model/shard_1/config.json", "model/shard_1/weights", "chat.jinja")


@pytest.fixture
def now(tmp_path, monkeypatch):
    for name in FILES:
        for folder in ("here", "there"):
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("old")
    monkeypatch.chdir(tmp_path / "here")
    config = {"model": "./model", "engine_args": {"chat_template": "chat.jinja"}}
    return lambda **more: fingerprint(Config(**config | more))


@pytest.mark.parametrize("name", [*FILES, ".env"])
def test_a_file_that_a_replica_reads_counts(now, name):
    before = now()
    Path(name).write_text("P2P_DTYPE=float16")
    assert now() != before


def test_variables_and_the_working_folder_count_but_scaling_does_not(now, monkeypatch):
    seen = {now()}
    monkeypatch.setenv("SSH_TTY", "/dev/pts/9")
    assert now(max_replicas=3) in seen
    monkeypatch.setenv("P2P_REVISION", "v2")
    seen.add(now())
    monkeypatch.chdir("../there")
    assert len(seen | {now(), now(stages=2)}) == 4


def test_adapters_are_served_before_any_replica_is_up_and_a_changed_one_is_noticed(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    config = Config(model="me/model", engine_args={"lora-modules": [f"mine={tmp_path}"]})
    assert config.served_names == ["me/model", "mine"]
    before = fingerprint(config)
    (tmp_path / "adapter_model.safetensors").write_text("new")
    assert fingerprint(config) != before
