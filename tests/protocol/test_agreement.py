import re

import pytest
from msgspec.structs import replace

from p2p.errors import P2PError
from p2p.protocol import options
from p2p.protocol.handshake import Disagreement, agree, comparable_config
from p2p.protocol.messages import Offer, ProtocolError

WHOLE = Offer("1", "whole", None, None, 6, (3, 3), None, "float32", "abc", None, {}, {}, False)
SHARD_1 = replace(WHOLE, kind="shard", index=1, count=2, split=(2, 4))


def renumbered(layers, fingerprint):
    return replace(
        WHOLE, kind="renumbered", split=None, num_layers=layers, layers_fingerprint=fingerprint
    )


def test_the_cut_is_the_shards_then_the_users_then_the_balanced_one():
    assert agree([WHOLE, SHARD_1]) == (2, 4)
    assert agree([WHOLE, WHOLE], [1, 5]) == (1, 5)
    assert agree([WHOLE, WHOLE]) == (3, 3)
    assert agree([renumbered(4, "a"), renumbered(3, "b")]) == (4, 3)


@pytest.mark.parametrize(
    ("hellos", "layers", "words"),
    [
        ([WHOLE, SHARD_1], [3, 3], "the shards are cut 2,4"),
        ([WHOLE, WHOLE], [3, 4], "add up to the model's 6"),
        ([WHOLE, WHOLE], [6], "must give 2 counts"),
        ([renumbered(3, "a")] * 2, None, "ranks 0 and 1 hold the same layers"),
        (
            [WHOLE, replace(WHOLE, config={"rope.theta": "5"})],
            None,
            "rope.theta in config.json: rank 0 has none, rank 1 has 5",
        ),
    ],
)
def test_a_clash_is_named(hellos, layers, words):
    with pytest.raises(Disagreement, match=words):
        agree(hellos, layers)


def test_a_local_copy_agrees_with_the_hub_revision_that_it_is_a_copy_of():
    assert agree([replace(WHOLE, revision="f00"), WHOLE]) == (3, 3)


def test_configs_compare_by_what_they_compute():
    config = {"_name_or_path": "/x", "num_hidden_layers": 2, "rope": {"theta": 5}}
    assert comparable_config(config, False) == {"num_hidden_layers": "2", "rope.theta": "5"}
    assert comparable_config(config, renumbered=True) == {"rope.theta": "5"}


def test_a_follower_keeps_its_own_devices_options_and_takes_the_rest():
    own = {"dtype": "auto", "seed": 3, "enforce_eager": True}
    adopted, notes = (f(own, {"dtype": "float32"}) for f in (options.adopt, options.overruled))
    assert adopted == {"dtype": "float32", "enforce_eager": True}
    assert notes == ["using rank 0's seed (the default), not this rank's (3)"]


@pytest.mark.parametrize("name", ["trust_remote_code", "model", "worker_cls", "hf_overrides"])
def test_rank_0_cannot_make_a_stage_load_code_or_files(name):
    with pytest.raises(ProtocolError, match=name):
        options.adopt({}, {name: "x"})


def test_what_a_ring_cannot_do_is_allowed_on_one_stage_alone():
    options.check_options({"data_parallel_size": 2}, stages=1)
    options.check_options({"data_parallel_size": 1, "enable_sleep_mode": False}, stages=2)
    with pytest.raises(P2PError, match="enable_sleep_mode works only with one stage"):
        options.check_options({"enable_sleep_mode": True}, stages=2)


def test_each_stage_keeps_its_own_tensor_parallel_size():
    own = {"tensor_parallel_size": 4}
    options.check_options(own, stages=2)
    assert options.matched(own) == {}
    assert options.adopt(own, {}) == own


@pytest.mark.parametrize(
    ("config", "size", "sizes"),
    [
        ({"num_attention_heads": 40, "num_key_value_heads": 8}, 3, "1, 2, 4, 8 or 40"),
        ({"num_attention_heads": 40, "num_key_value_heads": 8}, 5, "1, 2, 4, 8 or 40"),
        ({"num_attention_heads": 8, "num_key_value_heads": 1}, 16, "1, 2, 4 or 8"),
        ({"n_head": 25}, 2, "1, 5 or 25"),
        ({"n_head": 1}, 2, "1"),
    ],
)
def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(config, size, sizes):
    with pytest.raises(P2PError, match=rf"size {size} does not divide .* Use {sizes}\.$"):
        options.check_heads({"tensor_parallel_size": size}, config)
    for suitable in re.findall(r"\d+", sizes):
        options.check_heads({"tensor_parallel_size": int(suitable)}, config)


@pytest.mark.parametrize("heads", [None, "12", [4, 8], 0, 10**12])
def test_heads_that_cannot_be_read_are_left_to_vllm(heads):
    options.check_heads({"tensor_parallel_size": 7}, {"num_attention_heads": heads})


@pytest.mark.parametrize("size", [0, -2, 1.5, "two", True, None])
def test_a_size_that_is_no_count_is_refused(size):
    with pytest.raises(P2PError, match="whole number from 1"):
        options.workers({"tensor_parallel_size": size})
