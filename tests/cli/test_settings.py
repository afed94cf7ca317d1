import argparse
import os

import pytest

from p2p.cli import generate, serve
from p2p.cli.flags import settings_from
from p2p.cli.main import with_dashes
from p2p.configs.files import load_hub_variables
from p2p.errors import P2PError
from p2p.settings import Settings


@pytest.fixture(autouse=True)
def clean_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})


def settings(*words):
    parser = argparse.ArgumentParser()
    generate.add_arguments(parser)
    return settings_from(parser.parse_args(with_dashes(words)))


def test_a_flag_beats_the_environment_beats_dotenv_beats_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("rank: 1\nworld-size: 1\nIROH_PORT: 1\nlocal_rank: 1\n")
    (tmp_path / ".env").write_text("RANK=2\nWORLD_SIZE=2\nexport IROH_PORT='2'\nOTHER=x\n")
    os.environ.update(RANK="3", WORLD_SIZE="3", LOCAL_RANK="")
    got = settings("--rank", "4", "--config", "c.yaml")
    assert (got.rank, got.world_size, got.iroh_port, got.local_rank) == (4, 3, 2, 1)


def test_every_setting_has_a_flag():
    unflagged = set(Settings.model_fields)
    for command in (generate, serve):
        command.add_arguments(parser := argparse.ArgumentParser())
        unflagged -= vars(parser.parse_args([])).keys()
    assert unflagged == {"engine_args", "relay_proxy"}  # the second may hold a password


def test_every_variable_reaches_the_links():
    os.environ.update(RANK="1", WORLD_SIZE="2", IROH_PEER_ID="abc", IROH_SEED="0", IROH_PORT="7")
    os.environ.update(IROH_RELAY="off", P2P_KEY_FILE="/k", CACHE_DIR="/c")
    link = settings().link_options
    assert (link.rank, link.world_size, link.peers, link.seed, link.port) == (1, 2, "abc", 0, 7)
    assert (link.relay, str(link.key_file), link.join_timeout_s) == ("off", "/k", 7200)
    assert str(settings().download_dir) == "/c"


def test_ranks_come_from_slurm_under_srun_but_not_in_a_batch_script():
    os.environ.update(SLURM_PROCID="2", SLURM_NTASKS="4", SLURM_LOCALID="1")
    assert (settings().rank, settings().world_size) == (0, 1)
    os.environ["SLURM_STEP_NUM_TASKS"] = "4"
    assert (settings().rank, settings().world_size, settings().local_rank) == (2, 4, 1)
    os.environ["RANK"] = "3"
    assert settings().rank == 3


def test_flags_take_underscores_and_values_keep_theirs():
    got = settings("--top_p=0.5", "--max_model_len", "auto", "--stop", "a_b", "c", "--stop=--d_e")
    assert got.sampling == {"top_p": 0.5, "stop": ["a_b", "c", "--d_e"]}
    assert got.engine_options == {"max_model_len": -1}


def test_engine_arguments_are_json_or_text_and_add_to_the_config_files(tmp_path):
    (tmp_path / "c.yaml").write_text("iroh_relay: off\nseed:\n")
    assert settings("--config", "c.yaml").iroh_relay == "off"
    (tmp_path / "c.yaml").write_text("engine_args: {block-size: 32, seed: 1}")
    given = ["seed=2", "kv-cache-dtype=fp8", 'hf_overrides={"a": [1]}', "x=False", "y"]
    got = settings("--config", "c.yaml", *(f"--engine-arg={text}" for text in given))
    assert got.engine_options == {
        "block_size": 32,
        "seed": 2,
        "kv_cache_dtype": "fp8",
        "hf_overrides": {"a": [1]},
        "x": False,
        "y": True,
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("model: é\r\nlayers: [1, 2]\r\n".encode(encoding))
    (tmp_path / ".env").write_bytes("RANK=1\r\nHF_TOKEN=secret\r\n".encode(encoding))
    got = settings("--config", "c.yaml")
    assert (got.model, got.layers, got.rank) == ("é", (1, 2), 1)
    load_hub_variables()
    assert (os.environ["HF_TOKEN"], os.environ.get("RANK")) == ("secret", None)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("temprature: 1", "temprature is not a setting. Did you mean temperature?"),
        ("rank: one", "rank in c.yaml is 'one'"),
        ("rank: 1\n  model: x", "c.yaml line 2"),
        ("- rank", "must hold settings"),
        ("stop: &a [*a]", "lies in its own anchor"),
        ("n:\xa01\nseed: 2", "no-break spaces"),
        ("stop: *a", "line 1.*undefined alias"),
        ("top-p: 1\ntop_p: 0.5", "top_p is given twice"),
        ("chat: !!bool maybe", "not YAML"),
        ("[" * 5000 + "]" * 5000, "nested more than 32"),
        ("#" * 300_000, "longer than"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, config, words):
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(P2PError, match=words):
        settings("--config", "c.yaml")


def test_a_bad_value_is_called_what_the_user_called_it():
    with pytest.raises(P2PError, match="--layers is '3,x'"):
        settings("--layers", "3,x")
    os.environ["WORLD_SIZE"] = "two"
    with pytest.raises(P2PError, match="WORLD_SIZE is 'two'"):
        settings()


def test_auto_takes_every_gpu_unless_a_size_is_given(monkeypatch):
    os.environ["P2P_TENSOR_PARALLEL_SIZE"] = "auto"
    assert settings().engine_options == {"tensor_parallel_size": 1}
    monkeypatch.setattr("p2p.settings.sources.visible_gpus", lambda: list("0123"))
    flags = [[], ["--stages=2"], ["-tp", "1"], ["--engine-arg=tensor-parallel-size=3"]]
    sizes = [settings(*each).engine_options["tensor_parallel_size"] for each in flags]
    assert sizes == [4, 2, 1, 3]
