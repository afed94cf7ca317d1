"""Stages that would not compute one model stop, on both ends, before they load weights."""

import json
import shutil
from importlib.metadata import version

import pytest
from safetensors.numpy import load_file, save_file

from p2p.protocol.messages import PROTOCOL_VERSION
from tests.support import checkpoints
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def shards(tmp_path_factory, model):
    with Ranks(tmp_path_factory.mktemp("cut")) as ranks:
        return ranks.shard(model("llama"), "--num-shards", 2)


def changed(folder, target, change):
    shutil.copytree(folder, target)
    tensors = load_file(target / "model.safetensors")
    save_file(change(tensors), target / "model.safetensors", metadata={"format": "pt"})
    return target


def assert_all_refuse(ring, *words):
    for rank in ring:
        error = rank.fails()
        assert all(word in error for word in words), error
        assert "loading layers" not in rank.log


def test_swapped_shards(ranks, shards):
    ring = ranks.ring(["--model", shards / "shard_1"], ["--model", shards / "shard_0"])
    assert_all_refuse(ring, "rank 0 holds shard 1 of 2, but needs shard 0")


def test_doubled_shards(ranks, shards):
    ring = ranks.ring(*[["--model", shards / "shard_0"]] * 2)
    assert_all_refuse(ring, "rank 1 holds shard 0 of 2, but needs shard 1")


def test_shards_cut_for_another_world_size(ranks, shards, model):
    ring = ranks.ring(["--model", shards], ["--model", shards], ["--model", model("llama")])
    assert_all_refuse(ring, "cut in 2", "WORLD_SIZE is 3")


def test_another_world_size(ranks, model):
    ring = [
        ranks.start(
            *("--model", model("llama"), "--rendezvous", ranks.folder / "meeting"),
            env={"RANK": rank, "WORLD_SIZE": size},
        )
        for rank, size in enumerate([2, 3])
    ]
    assert_all_refuse(ring, "WORLD_SIZE", "2", "3")


def test_shards_of_two_different_cuts(ranks, shards, model):
    other = ranks.shard(model("llama"), "--num-shards", 2, "--layers", "1,5")
    assert_all_refuse(ranks.ring(["--model", shards], ["--model", other]), "(3, 3)", "(1, 5)")


def test_another_revision(ranks, shards):
    each = []
    for rank, commit in enumerate(["a" * 40, "b" * 40]):
        shard = shutil.copytree(shards / f"shard_{rank}", ranks.folder / f"shard_{rank}")
        [path] = [p for p in shard.glob("*.json") if '"fingerprint"' in p.read_text()]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": commit}))
        each.append(["--model", shard])
    assert_all_refuse(ranks.ring(*each), "revision", "a" * 40, "b" * 40)


def test_a_fine_tune_with_the_same_shapes(ranks, shards, model):
    tuned = changed(
        model("llama"),
        ranks.folder / "tuned",
        lambda tensors: {k: v * 1.01 if "mlp" in k else v for k, v in tensors.items()},
    )
    assert_all_refuse(ranks.ring(["--model", shards], ["--model", tuned]), "fingerprint")


def test_another_checkpoint_dtype(ranks, shards, model):
    half = changed(
        model("llama"),
        ranks.folder / "half",
        lambda tensors: {name: value.astype("float16") for name, value in tensors.items()},
    )
    config = half / "config.json"
    config.write_text(config.read_text().replace("float32", "float16"))
    ring = ranks.ring(["--model", shards], ["--model", half])
    assert_all_refuse(ring, "checkpoint dtype", "rank 0 has float32", "rank 1 has float16")


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (
            "from p2p.protocol import messages; messages.PROTOCOL_VERSION = 99",
            ["protocol version", f"{PROTOCOL_VERSION}", "99"],
        ),
        (
            "from p2p.node import holding; holding.version = lambda _: '0.1.2'",
            ["vLLM version", f"rank 0 has {version('vllm')}", "rank 1 has 0.1.2"],
        ),
    ],
)
def test_another_version(ranks, shards, patch, words):
    other_release = ranks.folder / "other_release.py"
    other_release.write_text(f"{patch}\nfrom p2p.cli.main import main\nexit(main())")
    common = ["--model", shards, "--world-size", 2, "--rendezvous", ranks.folder / "meeting"]
    ring = [
        ranks.start(*common, "--rank", 0),
        ranks.start("generate", *common, "--rank", 1, script=other_release),
    ]
    assert_all_refuse(ring, *words)


def test_an_override_of_the_model_given_to_one_rank_alone(ranks, shards):
    override = ["--engine-arg", 'hf_overrides={"rms_norm_eps": 0.1}']
    ring = ranks.ring(["--model", shards, *override], ["--model", shards])
    assert_all_refuse(ring, "hf_overrides", "0.1", "rank 1 has none")


def test_a_prime_vllm_shard_beside_a_whole_model(ranks, model):
    prime = checkpoints.build_prime_shards(model("llama"), ranks.folder / "prime", [3, 3])
    ring = ranks.ring(["--model", model("llama")], ["--model", prime / "shard_1"])
    assert_all_refuse(ring, "a whole model", "a prime-vllm shard")
