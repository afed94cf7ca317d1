"""What a stage finds in a folder, and what it refuses to start from."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from p2p.errors import P2PError
from p2p.shards.locate import locate
from tests.shards.weights import (
    contents,
    edit_json,
    flip_last_byte,
    layer_numbers,
    noise,
    read_folder,
    read_stage,
    save_model,
    tensors_for,
)
from tests.support.checkpoints import build_prime_shards

SHARD = Path("shards/shard_1")
WEIGHTS = SHARD / "stage-00001-of-00001.safetensors"
MANIFEST = SHARD / "p2p_shard.json"


@pytest.fixture
def cut(llama, shard):
    shard(llama, "--layers", "2,4")


def start(model="shards"):
    return locate(str(model), 1, 2).prepare((2, 4))


def test_a_whole_model_gives_each_stage_its_own_tensors_in_place(llama, cache):
    source = locate(str(llama), 1, 3)
    assert (source.kind, source.index, source.count) == ("whole", None, None)
    assert (source.num_layers, source.split, source.checkpoint_dtype) == (6, (2, 2, 2), "float32")
    weights = source.prepare((1, 4, 1))
    assert weights.folder == llama
    assert layer_numbers(weights.tensors) == [1, 2, 3, 4]
    assert not cache.exists()
    with pytest.raises(P2PError, match="adds up to 5"):
        source.prepare((1, 3, 1))


def test_one_stage_gets_every_tensor(llama):
    assert read_stage(locate(str(llama), 0, 1).prepare((6,))) == read_folder(llama)


def test_a_model_that_loops_over_its_layers_runs_whole_but_is_not_cut():
    model = save_model("model", num_hidden_layers=8)
    assert read_stage(locate("model", 0, 1).prepare((8,))) == read_folder(model)
    with pytest.raises(P2PError, match="cannot be cut apart"):
        locate("model", 0, 2)


def test_a_first_layer_without_a_norm_is_not_taken_for_damage():
    norms = {f"model.layers.{n}.attn_norm.weight": noise("norm", (8,)) for n in (1, 2, 3)}
    assert locate(str(save_model("model", tensors_for() | norms)), 0, 2).split == (2, 2)


def test_a_shard_stands_in_for_its_deleted_source(llama, cut):
    whole = locate(str(llama), 1, 2)
    expected = read_stage(whole.prepare((2, 4)))
    shutil.rmtree(llama)
    for model in ("shards", "shards/shard_1/"):
        source = locate(model, 1, 2)
        assert (source.kind, source.index, source.count, source.split) == ("shard", 1, 2, (2, 4))
        assert (source.fingerprint, source.config) == (whole.fingerprint, whole.config)
        weights = source.prepare((2, 4))
        assert weights.folder == SHARD.absolute()
        assert read_stage(weights) == expected


def test_another_ranks_shard_is_described_so_that_both_ends_can_report_it(cut):
    source = locate("shards/shard_0", 2, 3)
    assert (source.index, source.count) == (0, 2)
    with pytest.raises(P2PError, match="cut as 2,4 layers, but the pipeline uses 3,3"):
        source.prepare((3, 3))


def test_an_absent_shard_is_named(cut):
    with pytest.raises(P2PError, match=r"no shard_2 \(it has shard_0, shard_1\)"):
        locate("shards", 2, 3)
    with pytest.raises(P2PError, match="no folder shards/shard_2"):
        locate("shards/shard_2", 2, 3)


def test_the_fingerprint_ignores_files_and_sees_a_change_to_any_tensor():
    def fingerprint(name, tensors, files=1):
        return locate(str(save_model(name, tensors, files)), 0, 1).fingerprint

    tensors = tensors_for()
    original = fingerprint("one-file", tensors)
    assert fingerprint("three-files", tensors, files=3) == original
    assert all(fingerprint(k, tensors | {k: -tensor}) != original for k, tensor in tensors.items())


def test_the_fingerprint_of_a_large_model_sees_a_merged_adapter():
    tensors = tensors_for(60)
    experts = [f"model.layers.{n}.mlp.experts.{e}.weight" for n in range(60) for e in range(100)]
    tensors |= dict.fromkeys(experts, tensors["model.norm.weight"])
    tuned = {name: -tensor if "q_proj" in name else tensor for name, tensor in tensors.items()}
    save_model("base", tensors, num_hidden_layers=60)
    save_model("tuned", tuned, num_hidden_layers=60)
    assert locate("base", 0, 1).fingerprint != locate("tuned", 0, 1).fingerprint


def test_the_fingerprint_that_manifests_store_does_not_drift(smol):
    assert locate(str(smol), 0, 1).fingerprint == "c5184bb45060fa4cc4a2fe796014e534"


def lose_a_tensor():
    tensors = {name: tensor.copy() for name, tensor in load_file(WEIGHTS).items()}
    del tensors["model.layers.3.mlp.up_proj.weight"]
    save_file(tensors, WEIGHTS)


DAMAGE = {
    f"{WEIGHTS} is missing": WEIGHTS.unlink,
    f"{WEIGHTS} is truncated": lambda: os.truncate(WEIGHTS, 100_000),
    f"{WEIGHTS} is damaged": lambda: flip_last_byte(WEIGHTS),
    f"{WEIGHTS} lacks the tensor model.layers.3.mlp.up_proj.weight": lose_a_tensor,
    "chat_template.jinja is missing": (SHARD / "chat_template.jinja").unlink,
    "tokenizer.json is truncated": lambda: os.truncate(SHARD / "tokenizer.json", 100),
    "config.json is not valid JSON": lambda: os.truncate(SHARD / "generation_config.json", 9),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_shard_is_refused_by_name_and_sharding_again_repairs_it(
    reason, llama, cut, shard
):
    start()
    before = contents(SHARD)
    DAMAGE[reason]()
    with pytest.raises(P2PError, match=reason):
        start()
    shard(llama, "--layers", "2,4")
    assert contents(SHARD) == before
    start()


def test_weights_are_hashed_only_at_the_first_start(cut, monkeypatch):
    first = start()
    monkeypatch.setattr("p2p.shards.verify.progress", None)
    assert start() == first


def test_a_cache_that_cannot_be_written_does_not_stop_a_shard(cut, cache):
    cache.touch()
    assert layer_numbers(start().tensors) == [2, 3, 4, 5]


def test_an_edited_config_is_used_with_a_warning_and_survives_sharding_again(llama, cut, shard):
    edit_json(SHARD / "config.json", max_position_embeddings=4096)
    assert "config.json was changed" in shard(llama, "--layers", "2,4", warned=True)
    assert locate("shards", 1, 2).config["max_position_embeddings"] == 4096
    start()
    edit_json(SHARD / "config.json", num_hidden_layers=4)
    with pytest.raises(P2PError, match="gives 4 layers"):
        start()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": 2, "split": "new"}, "format version 2"),
        ({"index": 2}, "shard 2 of only 2"),
        ({"split": [0, 6]}, "is broken"),
        ({"files": {"../x.json": {"size": 1, "blake3": ""}}}, "not a file in its folder"),
        ({"tensors": {"a": "../shard_0/" + WEIGHTS.name}}, "none of its weights"),
        ({"tensors": {"a": WEIGHTS.name}}, "lacks the tensor a"),
        ({"tensors": {"lm_head.weight": WEIGHTS.name}}, "does not list"),
        ({"tensors": {}, "files": {}}, "is broken"),
    ],
)
def test_a_broken_manifest_is_refused(changes, reason, cut):
    edit_json(MANIFEST, **changes)
    with pytest.raises(P2PError, match=reason):
        start()


def test_a_shard_without_its_manifest_is_not_taken_for_a_model(cut):
    MANIFEST.unlink()
    with pytest.raises(P2PError, match=r"unfinished shard: p2p_shard\.json is missing"):
        start()


@pytest.mark.parametrize("kind", ["llama", "gemma3", "moe"])
def test_prime_vllm_shards_come_out_as_the_whole_models_stages(kind, built):
    from transformers import AutoConfig

    split = (1, 3, 2)
    build_prime_shards(built(kind), "prime", split)
    sources = [locate("prime", rank, 3) for rank in range(3)]
    assert len({source.fingerprint for source in sources}) == 1
    assert len({source.layers_fingerprint for source in sources}) == 3
    for rank, source in enumerate(sources):
        assert (source.kind, source.index, source.count) == ("renumbered", rank, 3)
        assert (source.num_layers, source.split) == (split[rank], None)
        weights, whole = source.prepare(split), locate(str(built(kind)), rank, 3)
        assert read_stage(weights) == read_stage(whole.prepare(split))
        assert json.loads((weights.folder / "config.json").read_text()) == whole.config
        assert AutoConfig.from_pretrained(weights.folder).num_hidden_layers == 6
        assert (weights.folder / "chat_template.jinja").is_file()


def test_a_per_layer_list_that_was_cut_down_is_extended_only_if_it_is_uniform():
    save_model("a/shard_1", layer_types=["full_attention"] * 4)
    config = json.loads((start("a").folder / "config.json").read_text())
    assert config["layer_types"] == ["full_attention"] * 6
    save_model("b/shard_1", layer_types=["sliding_attention", "full_attention"] * 2)
    with pytest.raises(P2PError, match="cannot be known"):
        start("b")


def test_prime_vllm_shards_that_do_not_add_up_are_refused():
    save_model("a/shard_1", layer_types=["full_attention"] * 12)
    with pytest.raises(P2PError, match="describes 12 layers, but the stages hold 6"):
        start("a")
    with pytest.raises(P2PError, match="holds 4 layers, but the split 3,3 gives rank 1 3"):
        locate(str(save_model("b/shard_1")), 1, 2).prepare((3, 3))
