"""Bad flags and broken checkpoints: a reason, a non-zero exit, and nothing written."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from p2p.errors import P2PError
from p2p.shards.locate import locate
from tests.shards.weights import contents, edit_json, noise, read_folder, save_model, tensors_for

INDEX = "model.safetensors.index.json"


@pytest.fixture
def refusal(shard):
    def run(model, *flags, status=1):
        message = shard(model, *(flags or ("--num-shards", 2)), status=status)
        assert not Path("shards").exists()
        return message

    return run


@pytest.mark.parametrize(
    ("flags", "status", "reason"),
    [
        ("--num-shards 5", 1, "cannot cut 4 layers into 5 stages"),
        ("--num-shards 0", 1, "from 1 to the layer count"),
        ("--num-shards 99999999999", 1, "from 1 to the layer count"),
        ("--dry-run", 1, "say how to cut"),
        ("--layers 1,2", 1, "adds up to 3 layers, but the model has 4"),
        ("--layers 4,0", 1, "a stage with no layer"),
        ("--layers 1,3 --num-shards 3", 1, "--layers has 2 entries"),
        ("--layers 1;3", 2, "such as 8,12,10"),
        ("--memory 24,0", 2, "above 0"),
        ("--memory nan,1", 2, "above 0"),
        ("--memory 1,1 --layers 2,2", 2, "not allowed with"),
        ("--num-shards 2 --only 2", 1, "numbered 0 to 1"),
        ("--num-shards 2 --private", 1, "--remote-dir"),
        ("--num-shards 2 --public", 1, "--public is for uploads"),
        ("--num-shards 2 --remote-dir a/b --public --private", 2, "not allowed with"),
        ("--num-shards 2 --remote-dir repo", 1, "USER/REPO"),
        ("--num-shards 2 --revision main", 1, "is a folder"),
        ("--num-shards 2 --local-dir model", 1, "holds a model"),
        ("--num-shards 2 --local-dir model/config.json", 1, "Not a directory"),
    ],
)
def test_bad_flags(flags, status, reason, refusal):
    assert reason in refusal(save_model("model"), *flags.split(), status=status)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("./absent", "neither a folder nor a Hub name"),
        ("", "neither a folder nor a Hub name"),
        ("model/model.safetensors", "is a file"),
        (".", "has no config.json"),
        ("nobody/nothing", "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_name_that_is_no_model(name, reason, refusal):
    save_model("model")
    assert reason in refusal(name)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("pytorch_model.bin", "only pickled"), ("a.gguf", "only GGUF"), ("a.txt", "no .safetensors")],
)
def test_weights_in_another_format(name, reason, refusal):
    model = save_model("model")
    (model / "model.safetensors").rename(model / name)
    assert reason in refusal(model)


@pytest.mark.parametrize("given", ["folder", "folder/a.gguf", "me/gguf"])
@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("general.source.huggingface.repository", "me/tuned", "--model me/tuned, "),
        ("general.base_model.0.repo_url", "https://huggingface.co/me/base", "as its base model"),
        ("general.source.url", "https://example.org/a/\x1b[2J", "safetensors version"),
    ],
)
def test_a_gguf_file_names_the_repo_that_it_was_made_from(given, key, value, advice, refusal, hub):
    Path("folder").mkdir()
    writer = gguf.GGUFWriter("folder/a.gguf", "llama")
    writer.add_string(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    Path("folder/README.md").write_text("A card.")
    hub.publish("me/gguf", Path("folder"))
    assert advice in refusal(given)


@pytest.mark.parametrize(
    ("lost", "reason"),
    [
        ("model.layers.2.", "no tensors named model.layers.2.*"),
        ("model.layers.2.mlp", "lacks model.layers.2.mlp.up_proj.weight"),
        ("model.layers.", "unknown layout"),
        ("lm_head", "lacks lm_head.weight"),
        ("model.embed", "lacks the token embeddings"),
    ],
)
def test_missing_tensors(lost, reason, refusal):
    kept = {name: t for name, t in tensors_for().items() if not name.startswith(lost)}
    assert reason in refusal(save_model("model", kept))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"num_hidden_layers": 4,\n}', "line 2"),
        ("", "not valid JSON"),
        ("[]", "one JSON object"),
        ("{}", "how many layers"),
        ('{"num_hidden_layers": "4"}', "without quotes"),
        ('{"num_hidden_layers": 1000000000}', "from 1 to 512"),
        ('{"num_layers": 4, "is_encoder_decoder": true}', "encoder-decoder"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * 17_000_000, "the limit", id="huge"),
    ],
)
def test_a_broken_config(text, reason, refusal):
    model = save_model("model")
    (model / "config.json").write_text(text)
    message = refusal(model)
    assert "model/config.json" in message
    assert reason in message


def with_header(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start=0, stop=8, **changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [start, stop], **changes}


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "truncated"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"\xff" * 64, "not a safetensors file"),
        (with_header({"a": entry()})[:20], "truncated inside its header"),
        (with_header({"a": entry()}, bytes(7)), "is truncated: it has"),
        (with_header({"a": entry()}, bytes(9)), "too long"),
        (with_header({"a": entry(), "b": entry()}), "overlaps"),
        (with_header({"a": entry(8, 16)}, bytes(16)), "follows a gap"),
        (with_header({"a": entry(-8, 0)}), "broken header"),
        (with_header({"a": entry(8, 0)}), "does not fit its shape"),
        (with_header({"a": entry(shape=[2**40, 2**40])}), "does not fit its shape"),
        (with_header({"a": entry(dtype="F99")}), "unknown type"),
        (with_header([]), "broken header"),
        (with_header(b'{"\xff": 1}'), "broken header"),
        (with_header(b'{"a":' + b"[" * 100_000), "broken header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_of_weights(data, reason, refusal):
    model = save_model("model")
    (model / "model.safetensors").write_bytes(data)
    message = refusal(model)
    assert "model/model.safetensors" in message
    assert reason in message


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(0, 1300), st.sampled_from(b'0129-.e"{}[],: \xff')), max_size=3)
)
def test_a_garbled_header_is_read_or_refused_but_never_crashes(changes):
    shutil.rmtree("model", ignore_errors=True)
    path = save_model("model") / "model.safetensors"
    data = bytearray(path.read_bytes())
    for position, byte in changes:
        data[position] = byte
    path.write_bytes(data)
    try:
        assert locate("model", 0, 2).num_layers == 4
    except P2PError as error:
        assert str(error).startswith("model")


@pytest.mark.parametrize(
    ("weight_map", "reason"),
    [
        ({"a": "../outside.safetensors"}, "not a file in its folder"),
        ({"a": "/outside.safetensors"}, "not a file in its folder"),
        ({"a": "model-0.safetensors\0"}, "not a file in its folder"),
        ({"a": "model-9.safetensors"}, "model-9.safetensors is missing"),
        ({"a": "model-0.safetensors"}, "lacks the tensor 'a'"),
        ({"a": 1}, "not an index of tensors"),
        ({}, "lists no tensors"),
    ],
)
def test_a_broken_index(weight_map, reason, refusal):
    save_file({"a": noise("a")}, "outside.safetensors")
    model = save_model("model", files=2)
    edit_json(model / INDEX, weight_map=weight_map)
    assert reason in refusal(model)


def test_two_copies_of_a_tensor_with_no_index_to_choose(refusal):
    model = save_model("model", files=2)
    (model / INDEX).unlink()
    shutil.copy(model / "model-0.safetensors", model / "old.safetensors")
    assert "in both model-0.safetensors and old.safetensors" in refusal(model)


def test_files_that_the_index_does_not_list_and_an_index_left_behind_are_ignored(shard):
    model = save_model("model", files=2)
    save_file(tensors_for(), model / "consolidated.safetensors")
    merged = save_model("merged")
    shutil.copy(model / INDEX, merged)
    assert locate("model", 0, 1).fingerprint == locate("merged", 0, 1).fingerprint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reaches_vllm_as_plain_utf8(encoding, shard):
    model = save_model("model", files=2, time_step_limit=[0, float("inf")])
    clean = (model / "config.json").read_bytes()
    for path in model.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    shard(model, "--num-shards", 1)
    assert contents("shards/shard_0")["config.json"] == clean
    assert read_folder("shards/shard_0") == read_folder(model)
    folder = locate("model", 0, 1).prepare((4,)).folder
    assert json.loads((folder / "config.json").read_text("utf-8")) == json.loads(clean)


def test_too_little_disk(refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    assert "its disk has 1.0 KiB free" in refusal(save_model("model"))


@pytest.mark.parametrize("large", ["stage-00001-of-00001.safetensors", "tokenizer.json"])
def test_a_disk_that_fills_meanwhile_is_named_with_the_file(large):
    model = save_model("model", tensors_for(shape=(128, 128) if "stage" in large else (8, 8)))
    (model / "tokenizer.json").write_text(" " * 2**19)
    Path("small").mkdir()
    # The check beforehand sees room, as if another program took it later.
    code = (
        "import shutil, sys; from p2p.cli.main import main; usage = shutil.disk_usage;"
        "shutil.disk_usage = lambda _: usage('.'); sys.exit(main(sys.argv[1:]))"
    )
    script = 'mount -t tmpfs -o size=256k none small && exec "$@"'
    flags = ["shard", "--model", model, "--num-shards", "1", "--local-dir", "small"]
    command = ["unshare", "-rm", "sh", "-c", script, "sh", sys.executable, "-c", code, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"small/shard_0/{large}: No space left on device" in done.stderr


def test_an_oversized_tokenizer(refusal):
    model = save_model("model")
    (model / "tokenizer.json").touch()
    os.truncate(model / "tokenizer.json", 2**30)
    assert "tokenizer.json is 1.0 GiB" in refusal(model)


def test_shards_of_another_cut_or_model_and_other_files_are_never_overwritten(llama, shard):
    shard(save_model("model"), "--num-shards", 2, "--only", 1)
    Path("mine/shard_1").mkdir(parents=True)
    Path("mine/shard_1/notes.txt").write_text("keep me")
    before = contents(".")
    assert "shard 1 of the split 2,2, not" in shard("model", "--layers", "1,3", status=1)
    assert "other weights (model)" in shard(llama, "--num-shards", 2, status=1)
    assert "did not write" in shard("model", "--num-shards", 2, "--local-dir", "mine", status=1)
    assert contents(".") == before


def test_a_shard_is_not_cut_again(shard):
    shard(save_model("model"), "--num-shards", 2)
    again = ("--num-shards", 2, "--local-dir", "again")
    assert "already a shard" in shard("shards/shard_0", *again, status=1)
    assert "holds shards" in shard("shards", *again, status=1)
    assert "by prime-vllm" in shard(save_model("p", shard_idx=0, num_shards=2), *again, status=1)
