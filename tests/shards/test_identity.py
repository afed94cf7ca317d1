"""Telling one model from another, and a whole model from a shard."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from p2p.machine.devices import Share
from p2p.node.holding import Holding
from p2p.protocol.handshake import Disagreement, agree
from p2p.settings import Settings
from p2p.shards.locate import locate
from tests.shards.weights import contents, read_stage, save_model, tensors_for
from tests.support.checkpoints import build_prime_shards

DEEP = tensors_for(60)
# The fingerprint takes no sample of this one.
UNSAMPLED = "model.embed_tokens.weight"


def save_deep(name, changed=None):
    tensors = DEEP | ({changed: -DEEP[changed]} if changed else {})
    return str(save_model(name, tensors, num_hidden_layers=60))


def without_digest(folder):
    manifest = Path(folder, "p2p_shard.json")
    record = json.loads(manifest.read_text())
    del record["digest"]
    manifest.write_text(json.dumps(record))


def meet(*models):
    """The split that stages with these models agree on."""
    each = (Settings(model=str(m), rank=r, world_size=len(models)) for r, m in enumerate(models))
    return agree([Holding(settings, Share()).offer for settings in each])


def test_a_fine_tune_of_one_tensor_does_not_join_its_base_whoever_else_is_there(shard):
    for name, changed in (("base", None), ("tuned", UNSAMPLED)):
        shard(save_deep(name, changed), "--num-shards", 3, "--local-dir", f"{name}-shards")
    assert locate("base", 0, 1).fingerprint == locate("tuned", 0, 1).fingerprint
    without_digest("base-shards/shard_0")
    assert meet("base-shards", "base-shards", "base") == (20, 20, 20)
    for last in ("tuned", "tuned-shards"):
        with pytest.raises(Disagreement, match=r"digest: rank 1 has \w+, rank 2 has"):
            meet("base-shards", "base-shards", last)


def test_the_digest_is_the_same_however_the_model_comes_and_does_not_drift(hub, shard, monkeypatch):
    hub.publish("me/base", save_deep("base"))
    shard("base", "--num-shards", 2)
    locate("me/base", 0, 2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("me/base", 0, 2).digest() is None
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        digests = {locate(model, 0, 2).digest() for model in ("base", "shards", "me/base")}
        assert digests == {"859ca630aeff46f950b4d1d6b17bf544"}


@pytest.mark.parametrize("has_digest", [True, False])
def test_shards_are_not_called_ready_after_the_models_weights_changed(has_digest, shard):
    shard(save_deep("model"), "--num-shards", 2)
    if not has_digest:
        without_digest("shards/shard_0")
    before = contents("shards")
    save_file(DEEP | {UNSAMPLED: -DEEP[UNSAMPLED]}, "model/model.safetensors")
    assert "other weights" in shard("model", "--num-shards", 2, "--only", 0, status=1)
    assert contents("shards") == before


@pytest.mark.parametrize(
    ("name", "stages", "settings", "expected"),
    [
        ("shard_1", 2, {}, ("renumbered", 1, None)),
        ("model", 2, {"shard_idx": 1, "num_shards": 2}, ("renumbered", 1, 2)),
        ("qwen-1.2", 2, {"layer_types": ["full_attention"] * 8}, ("renumbered", 1, 2)),
        ("qwen-1.8", 8, {}, ("renumbered", 1, 8)),
        ("qwen-1.2", 2, {}, ("whole", None, None)),
        ("phi-1.5", 2, {}, ("whole", None, None)),
        ("model-0.1", 1, {}, ("whole", None, None)),
    ],
)
def test_what_one_stage_can_tell_of_a_prime_vllm_shard(name, stages, settings, expected):
    source = locate(str(save_model(name, **settings)), 0, stages)
    assert (source.kind, source.index, source.count) == expected


@pytest.mark.parametrize(("name", "stages"), [("GLM-4.5", 5), ("GLM-4.6", 6)])
def test_a_whole_model_that_is_named_like_a_shard_runs_whole(name, stages, llama):
    shutil.copytree(llama, name)
    split = meet(*[name] * stages)
    assert split == meet(llama, *[name] * (stages - 1)) == locate(str(llama), 0, stages).split
    for rank in range(stages):
        named, plain = (locate(str(model), rank, stages).prepare(split) for model in (name, llama))
        assert read_stage(named) == read_stage(plain)


def test_prime_vllm_shards_with_nothing_but_their_names_are_still_shards(llama):
    build_prime_shards(llama, "prime", (2, 4), labelled=False)
    names = [Path(f"prime/shard_{rank}").rename(f"cut-{rank}.2") for rank in range(2)]
    assert meet(*names) == (2, 4)
    with pytest.raises(Disagreement, match="rank 0 holds shard 1 of 2"):
        meet(*reversed(names))
