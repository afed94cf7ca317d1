"""What goes into each shard."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.shards.weights import (
    contents,
    layer_numbers,
    noise,
    outside_layers,
    read_folder,
    save_model,
    tensors_for,
)
from tests.support.checkpoints import KINDS

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def read_shards(count):
    return [read_folder(f"shards/shard_{index}") for index in range(count)]


def assert_same_tensors(shards, model):
    source = read_folder(model)
    assert set().union(*shards) == set(source)
    assert all(tensor == source[name] for held in shards for name, tensor in held.items())


@pytest.mark.parametrize("kind", KINDS)
def test_shards_hold_their_layers_under_the_original_names_byte_for_byte(kind, built, shard):
    shard(built(kind), "--layers", "1,3,2")
    shards = read_shards(3)
    assert [layer_numbers(held) for held in shards] == [[0], [1, 2, 3], [4, 5]]
    assert_same_tensors(shards, built(kind))


@pytest.mark.parametrize(
    ("kind", "last"),
    [("llama", {HEAD}), ("llama-tied", {EMBEDDING}), ("llama-tied-head", {EMBEDDING, HEAD})],
)
def test_embeddings_and_head_go_only_where_they_are_used(kind, last, built, shard):
    shard(built(kind), "--num-shards", 3)
    held = [outside_layers(names) for names in read_shards(3)]
    assert held == [{EMBEDDING, NORM}, {NORM}, {NORM, *last}]


def test_a_config_that_is_silent_on_tying_gets_the_embeddings_at_both_ends(shard):
    shard(save_model("model", tie_word_embeddings=...), "--num-shards", 2)
    assert outside_layers(read_shards(2)[1]) == {EMBEDDING, NORM, HEAD}


def test_gpt2_is_cut_though_its_layers_are_named_h(gpt2, shard):
    shard(gpt2, "--layers", "5,1,6", "--only", 1)
    assert [path.name for path in Path("shards").iterdir()] == ["shard_1"]
    held = read_folder("shards/shard_1")
    assert outside_layers(held, "h.5.") == {"wpe.weight", "ln_f.weight", "ln_f.bias"}
    assert "h.5.attn.c_attn.weight" in held


@pytest.mark.parametrize(
    ("prefix", "embedding", "head"),
    [
        ("gpt_neox.layers.", "gpt_neox.embed_in.weight", "embed_out.weight"),
        ("backbone.layers.", "backbone.embeddings.weight", "lm_head.weight"),
        ("transformer.blocks.", "transformer.wte.weight", "lm_head.weight"),
        ("model.layers.", "model.tok_embeddings.weight", "output.weight"),
        (
            "transformer.encoder.layers.",
            "transformer.embedding.word_embeddings.weight",
            "transformer.output_layer.weight",
        ),
    ],
)
def test_other_naming_schemes_are_cut_alike(prefix, embedding, head, shard):
    model = save_model("model", tensors_for(prefix=prefix, outside=[embedding, head]))
    shard(model, "--num-shards", 4)
    shards = read_shards(4)
    assert [outside_layers(held, f"{prefix}{i}.") for i, held in enumerate(shards)] == [
        {embedding},
        set(),
        set(),
        {head},
    ]
    assert_same_tensors(shards, model)


def test_a_vision_tower_is_not_taken_for_the_layers_and_goes_to_every_stage(shard):
    tower = tensors_for(4, "vision_tower.layers.", ["vision_tower.embeddings.weight"], (32, 32))
    model = save_model(
        "model", tensors_for() | tower, num_hidden_layers=..., text_config={"num_hidden_layers": 4}
    )
    shard(model, "--num-shards", 2)
    shards = read_shards(2)
    assert [layer_numbers(held) for held in shards] == [[0, 1], [2, 3]]
    assert all(set(tower) <= set(held) for held in shards)


@pytest.mark.parametrize("name", ["model.layers.4.eh_proj.weight", "mtp.layers.0.fc.weight"])
def test_a_draft_head_goes_to_the_last_stage_with_the_embeddings(name, shard):
    shard(save_model("model", tensors_for() | {name: noise(name)}), "--num-shards", 2)
    first, last = read_shards(2)
    assert name not in first
    assert {name, EMBEDDING} <= set(last)


@pytest.mark.parametrize(
    "leaves",
    [
        {"weight": np.uint8, "weight_scale_inv": np.float32, "input_scale": np.float32},
        {"qweight": np.int32, "qzeros": np.int32, "scales": np.float16, "g_idx": np.int64},
    ],
    ids=["8-bit", "gptq-or-awq"],
)
def test_scales_travel_with_their_layer_and_the_skip_list_is_unchanged(leaves, shard):
    tensors = tensors_for()
    for layer in (0, 1, 3):
        module = f"model.layers.{layer}.mlp.up_proj"
        del tensors[f"{module}.weight"]
        tensors |= {f"{module}.{k}": noise(module + k, (3, 3), t) for k, t in leaves.items()}
    quantization = {"modules_to_not_convert": ["model.layers.2.mlp.up_proj"]}
    model = save_model("model", tensors, files=3, quantization_config=quantization)
    shard(model, "--layers", "1,3")

    shards = read_shards(2)
    assert [layer_numbers(held) for held in shards] == [[0], [1, 2, 3]]
    assert_same_tensors(shards, model)
    assert contents("shards/shard_1")["config.json"] == contents(model)["config.json"]
    for path in Path("shards").glob("*/*.safetensors"):
        data = path.read_bytes()
        length = int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8 : 8 + length]).items():
            if name in tensors:
                assert (8 + length + entry["data_offsets"][0]) % tensors[name].itemsize == 0


def test_fp8_and_bfloat16_keep_their_bytes_and_the_files_metadata(shard):
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    tensors = {
        name: torch.rand(8, 8).to(torch.float8_e4m3fn if "proj" in name else torch.bfloat16)
        for name in tensors_for()
    }
    model = save_model("model")
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt", "scheme": "fp8"})
    assert "bfloat16" in shard(model, "--num-shards", 2)
    assert_same_tensors(read_shards(2), model)
    with safe_open(next(Path("shards/shard_1").glob("*.safetensors")), "pt") as file:
        assert file.metadata()["scheme"] == "fp8"


def test_a_large_shard_is_spread_over_files(llama, shard, monkeypatch):
    monkeypatch.setattr("p2p.shards.write.FILE_BYTES", 200_000)
    shard(llama, "--num-shards", 2)
    assert len(list(Path("shards/shard_0").glob("*.safetensors"))) > 8
    assert_same_tensors(read_shards(2), llama)


def test_sharding_imports_neither_torch_nor_vllm(llama):
    code = (
        "import sys; from p2p.cli.main import main; import p2p.shards.locate, p2p.shards.hub\n"
        "assert main(sys.argv[1:]) == 0\n"
        "assert not {'torch', 'vllm', 'transformers'} & set(sys.modules)"
    )
    flags = ["shard", "--model", llama, "--num_shards", "2"]
    subprocess.run([sys.executable, "-c", code, *flags], check=True)
