"""Where the cuts fall, and what --dry-run says."""

from itertools import combinations, pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.shards.config import parse_config
from p2p.shards.headers import Tensor
from p2p.shards.layout import Layout
from p2p.shards.locate import locate
from p2p.shards.plan import balance, default_split, layers_of
from tests.shards.weights import save_model, tensors_for


def rows(table):
    return [line.split() for line in table.splitlines()[2:]]


@given(st.lists(st.integers(0, 1000), min_size=4, max_size=11), st.data())
def test_no_split_has_a_less_full_fullest_stage(sizes, data):
    first, last, everywhere, *layers = (
        [Tensor(str(i), "U8", (size,), "", 0, size)] for i, size in enumerate(sizes)
    )
    layout = Layout("", layers, first, last, everywhere)
    shares = data.draw(st.lists(st.integers(1, 80), min_size=1, max_size=len(layers)))

    def fullest(split):
        stages = (layout.of_stage(layers_of(split, i)) for i in range(len(split)))
        return max(
            sum(t.size for t in ts) / share for ts, share in zip(stages, shares, strict=True)
        )

    splits = [
        tuple(b - a for a, b in pairwise([0, *cuts, len(layers)]))
        for cuts in combinations(range(1, len(layers)), len(shares) - 1)
    ]
    chosen = balance(layout, parse_config({"n_layer": len(layers)}, ""), shares)
    assert chosen in splits
    assert fullest(chosen) == min(map(fullest, splits))


def test_the_default_cut_counts_embeddings_and_head_and_a_dry_run_writes_nothing(smol, shard):
    # A layer has 6.75 MiB and the tied embeddings 54; a token's KV is 2 x 3 heads x 64 x 2 bytes.
    assert rows(shard(smol, "--num-shards", 3, "--dry-run")) == [
        ["0", "0-6", "101.3", "MiB", "5.2", "KiB"],
        ["1", "7-21", "101.3", "MiB", "11.2", "KiB"],
        ["2", "22-29", "108.0", "MiB", "6.0", "KiB"],
    ]
    assert not list(Path().iterdir())


def test_memory_cuts_in_proportion(smol, shard):
    assert "cut 2,28" in shard(smol, "--memory", "24GB, 80", "--dry-run")


def test_a_stage_that_will_not_fit_its_memory_is_warned_of(smol, shard):
    warnings = shard(smol, "--memory", "0.1,0.1", "--dry-run", warned=True)
    assert "shard 1 has 155.3 MiB of weights, more than its 0.1 GiB" in warnings


def test_there_may_be_as_many_shards_as_layers(smol, shard):
    assert len(rows(shard(smol, "--num-shards", 30, "--dry-run"))) == 30


def test_layers_without_attention_need_no_kv_cache(built, shard):
    table = rows(shard(built("hybrid"), "--layers", "2,2,2", "--dry-run"))
    assert [row[-2:] for row in table] == [["512", "B"], ["0", "B"], ["512", "B"]]


@pytest.mark.parametrize(
    ("config", "expected"),
    [({"kv_lora_rank": 96, "qk_rope_head_dim": 4, "dtype": "bfloat16"}, "400 B"), ({}, "unknown")],
)
def test_kv_bytes_follow_latent_attention_or_are_said_to_be_unknown(config, expected, shard):
    table = shard(save_model("model", **config), "--num-shards", 2, "--dry-run")
    assert table.strip().endswith(expected)


@pytest.mark.parametrize(
    "sharing",
    [
        {"num_kv_shared_layers": 2, "layer_types": ["sliding", "full"] * 3},
        {"kv_source_layers": [0, 1, 2, 2, 2, 2]},
        {"kv_source_layer_ids": [2], "compress_ratios": [0, 0, 2, 2, 0, 2, 0]},
    ],
)
def test_layers_that_share_a_kv_cache_stay_together(sharing, shard):
    model = save_model("model", tensors_for(6), num_hidden_layers=6, **sharing)
    assert "cut 2,4" in shard(model, "--num-shards", 2, "--dry-run")
    refusal = shard(model, "--layers", "3,3", status=1)
    assert "from layer 2, whose KV cache it reads" in refusal
    assert "only at layer 0, 1, 2." in refusal
    assert "at most 3" in shard(model, "--num-shards", 4, status=1)
    assert not Path("shards").exists()


def test_no_stage_is_left_with_only_layers_that_keep_no_state(shard):
    model = save_model(
        "model", tensors_for(6), num_hidden_layers=6, hybrid_override_pattern="M*M--*"
    )
    assert "gives stage 1 no attention or recurrent" in shard(model, "--layers", "3,2,1", status=1)
    assert "cut 1,1,2,2" in shard(model, "--num-shards", 4, "--dry-run")
    assert "use fewer stages" in shard(model, "--num-shards", 5, status=1)


def test_cross_layer_attention_is_cut_between_its_groups(shard):
    model = save_model("model", use_cla=True, cla_share_factor=2)
    assert "only at layer 0, 2." in shard(model, "--layers", "1,3", status=1)


def test_a_small_whole_model_gives_fewer_layers_to_the_stage_that_runs_the_head(smol, shard):
    assert [locate(str(smol), 0, stages).split for stages in (2, 3)] == [(18, 12), (12, 12, 6)]
    assert "cut 15,15" in shard(smol, "--num-shards", 2, "--dry-run")


@pytest.mark.parametrize(
    ("layer_bytes", "settings", "expected"),
    [
        (2**20, {}, (7, 1)),
        (2**27, {}, (4, 4)),
        (2**20, {"max_position_embeddings": 2**20}, (4, 4)),
        (2**20, {"layer_types": ["mamba", "attention"] * 4}, (4, 4)),
    ],
    ids=["small", "large weights", "long context", "hybrid"],
)
def test_a_whole_model_is_cut_by_bytes_where_it_might_not_fit(layer_bytes, settings, expected):
    layers = [[Tensor(str(n), "U8", (layer_bytes,), "", 0, layer_bytes)] for n in range(8)]
    table = [Tensor("embed", "U8", (8, layer_bytes), "", 0, 8 * layer_bytes)]
    config = parse_config({"n_layer": 8, "n_head": 1, "n_embd": 64, **settings}, "")
    assert default_split(Layout("", layers, table, table, []), config, "float16", 2) == expected
