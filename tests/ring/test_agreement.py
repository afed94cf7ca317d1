import pytest
from msgspec.structs import replace

from p2p.errors import P2PError
from p2p.ring import options
from p2p.ring.handshake import Disagreement, agree, comparable_config
from p2p.ring.messages import Hello, ProtocolError

WHOLE = Hello("1", "whole", None, None, 6, (3, 3), None, "float32", "abc", None, {}, {}, False)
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
    adopted, notes = options.adopt(own, {"dtype": "float32"})
    assert adopted == {"dtype": "float32", "enforce_eager": True}
    assert notes == ["using rank 0's seed (the default), not this rank's (3)"]


@pytest.mark.parametrize("name", ["trust_remote_code", "model", "worker_cls", "hf_overrides"])
def test_rank_0_cannot_make_a_stage_load_code_or_files(name):
    with pytest.raises(ProtocolError, match=name):
        options.adopt({}, {name: "x"})


def test_what_a_ring_cannot_do_is_allowed_on_one_stage_alone():
    options.check_options({"tensor_parallel_size": 2}, stages=1)
    options.check_options({"tensor_parallel_size": 1, "enable_lora": False}, stages=2)
    with pytest.raises(P2PError, match="enable_lora works only with one stage"):
        options.check_options({"enable_lora": True}, stages=2)
