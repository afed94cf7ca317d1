"""What a resume notices: any change of the model, and any option that is not known as harmless."""

import json
import os
import shutil
from pathlib import Path

import pytest

from p2p.batch import origin
from p2p.batch.job import Job, Server
from p2p.data.results import model as models
from p2p.data.results import options
from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError
from p2p.settings import Settings
from p2p.shards import checkpoint
from tests.support.ranks import Ranks


@pytest.fixture
def tiny(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text('{"prompt": "a"}\n')
    return Path(shutil.copytree(model("llama"), "tiny"))


def of(*flags, command=None, url=None):
    data = Data("in.jsonl", "tiny")
    server = Server(flags=flags, command=command, base_url=url)
    return origin.of_job(Job(data, Path("out"), server=server), Rows(data))


def change(then, now):
    try:
        then.resumed_by(now, "out", "start again")
    except P2PError as error:
        return str(error).partition(" changed since")[0]
    return None


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def flip_the_last_bit(folder):
    path = folder / "model.safetensors"
    data, times = bytearray(path.read_bytes()), path.stat()
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


SERVERS = [{}, {"command": "vllm serve tiny --port $SERVER_PORT"}, {"url": "http://127.0.0.1:9"}]


@pytest.mark.parametrize("server", SERVERS, ids=["own", "command", "url"])
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (flip_the_last_bit, "the model's weights"),
        (lambda m: (m / "chat_template.jinja").write_text("x"), "the model's chat template"),
        (lambda m: edit_json(m / "generation_config.json", top_k=2), "generation_config.json"),
        (lambda m: (m / "generation_config.json").unlink(), "generation_config.json"),
        (lambda m: edit_json(m / "config.json", rms_norm_eps=1), "the model's config.json"),
        (lambda m: edit_json(m / "tokenizer.json", normalizer={}), "the model's tokenizer"),
        (lambda m: edit_json(m / "tokenizer_config.json", chat_template="x"), "tokenizer_config"),
    ],
)
def test_a_change_behind_the_same_path_is_named(tiny, monkeypatch, server, edit, named):
    monkeypatch.setattr(checkpoint, "FINGERPRINT_SAMPLES", 4)  # as few as in a real model
    monkeypatch.setattr(models, "_LARGE_BYTES", 0)
    monkeypatch.setenv("CACHE_DIR", str(tiny.absolute().with_name("cache")))
    then = of(**server)
    assert change(then, of(**server)) is None
    edit(tiny)
    assert named in change(then, of(**server))


def test_the_same_model_saved_again_or_cut_is_no_change(tiny, tmp_path):
    from safetensors.numpy import load_file, save_file

    then = of()
    tensors = load_file(tiny / "model.safetensors")
    (tiny / "model.safetensors").unlink()
    files = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tiny / file)
    (tiny / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    edit_json(tiny / "config.json", transformers_version="99")
    (tiny / "README.md").write_text("A card.")
    (tiny / "train.py").write_text("pass")
    assert change(then, of()) is None

    with Ranks(tmp_path) as ranks:
        shards = ranks.shard(tiny, "--num-shards", 2)
    whole, cut = (models.of_pipeline({"model": each}) for each in (tiny, shards))
    assert change(whole, cut) is None and whole.id == cut.id


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (['--override-generation-config={"top_k": 1}'], "--override-generation-config"),
        (["--default-chat-template-kwargs", '{"a": 1}'], "--default-chat-template-kwargs"),
        (["--dtype=half"], "--dtype (from the default to float16)"),
        (["--kv_cache_dtype", "fp8"], "--kv-cache-dtype (from the default to fp8)"),
        (["--engine-arg", "kv_cache_dtype=fp8"], "--kv-cache-dtype (from the default to fp8)"),
        (["--activations", "int8"], "--activations (from the default to int8)"),
        (["-q", "awq"], "--quantization (from the default to awq)"),
        (["--no-such-flag-yet"], "--such-flag-yet (from the default to false)"),
        (["--dtype", "auto", "--activations=exact", "--stages", "2", "-tp", "auto"], None),
        (["--enforce-eager", "--max-model-len=9", "--engine-arg=block_size=32"], None),
        (["--no-enable-prefix-caching", "--speculate", "ngram", "-cc.mode=0"], None),
    ],
)
def test_an_option_is_a_change_unless_it_is_known_to_be_harmless(tiny, flags, named):
    assert change(of(), of(*flags)) == named


def test_an_option_means_the_same_wherever_it_is_given(tiny, monkeypatch):
    flagged = of("--dtype", "float32", '--hf-overrides={"a": 1.0, "b": 2}')
    Path("c.yaml").write_text("dtype: float\nengine_args:\n  hf_overrides: {b: 2, a: 1}\n")
    assert change(flagged, of("--config", "c.yaml")) is None
    monkeypatch.setenv("P2P_DTYPE", "bfloat16")
    assert change(flagged, of("--config", "c.yaml")) == "--dtype (from float32 to bfloat16)"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("CUDA_VISIBLE_DEVICES=1 vllm serve --enforce-eager a -tp 2 --dtype $D --port 9", None),
        ("vllm serve a \\\n  --dtype=$D --api-key $KEY --max-model-len 99", None),
        ("vllm serve --enforce-eager b --dtype $D", "the server's command"),
        ("vllm serve --port 9 b --dtype $D", "the server's command"),
        ("sglang serve a --dtype $D", "the server's command"),
        ("SOME_SWITCH=1 vllm serve a --dtype $D", "the server's command"),
        ("vllm serve a --dtype $D --sampling-backend x", "--sampling-backend"),
        ("vllm serve a --dtype $D # it's new", "--dtype"),
    ],
)
def test_a_servers_command_is_read_by_the_same_rule(tiny, command, named):
    found = change(of(command="vllm serve a --dtype $D"), of(command=command))
    assert named in found if named else found is None


def test_files_and_variables_that_a_command_names_count(tiny, monkeypatch):
    command = "bash serve.sh --chat-template t --dtype $D --port $SERVER_PORT >log 2>&1"
    for name in ("serve.sh", "t", "log"):
        Path(name).write_text("one")
    monkeypatch.setenv("D", "half")
    then = of(command=command)
    for name in ("serve.sh", "t", "log"):
        Path(name).write_text("two")
    monkeypatch.setenv("D", "float")
    assert (
        change(then, of(command=command)) == "the variable D and the file t and the file serve.sh"
    )


def test_another_kind_of_server_is_a_change_and_another_address_is_not(tiny):
    running = of(url="http://127.0.0.1:9")
    assert change(running, of(url="http://127.0.0.1:10")) is None
    assert "the server" in change(running, of()) and "the server" in change(of(), running)


def test_no_secret_is_recorded(tiny):
    command = "A_KEY=hunter2 serve --api-key hunter2 --admin-password hunter2 --x hunter2/hunter2"
    assert "hunter2" not in repr(of(command=command))


def test_every_setting_is_either_harmless_or_known_to_decide():
    deciding = {"model", "revision", "engine-args", "activations", "dtype", "trust-remote-code"}
    deciding |= {"parsers", "enable-lora", "lora-modules"}
    names = {name.replace("_", "-") for name in Settings.model_fields}
    sampling = Settings.model_construct(**dict.fromkeys(Settings.model_fields, 1)).sampling
    assert names - options.HARMLESS == deciding | set(options.spelt(sampling))
