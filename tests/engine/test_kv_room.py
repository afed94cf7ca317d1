"""A stage with less room than was planned, on the faked GPU and with an extensible cache."""

from types import SimpleNamespace

import pytest

from p2p.engine.kv_room import KVRoom
from p2p.errors import P2PError
from tests.engine.rings import Ring
from tests.engine.test_fake_gpu import BYTES_PER_BLOCK_AND_LAYER, EAGER, RIVALS, greedy


@pytest.mark.slow
def test_a_gpu_stage_allocates_the_blocks_that_it_can_and_no_others_are_used(model, tmp_path):
    own = {
        0: {"num_gpu_blocks_override": 50},
        1: {"kv_cache_memory_bytes": 4 * 3 * BYTES_PER_BLOCK_AND_LAYER},
    }
    first, last = Ring(model("llama"), (3, 3), tmp_path, EAGER, own, RIVALS, max_tokens=5).run()
    assert (first["blocks"], last["blocks"]) == (50, 4)
    assert first["preemptions"] > 0
    assert first["tokens"] == greedy(model("llama"), RIVALS, 5)


def extend(measured, asked):
    """What the worker is told, and what rank 0 is, when one request needs ten blocks."""
    answers = {
        "compile_or_warm_up_model": SimpleNamespace(num_kv_blocks=measured),
    }
    told = {}

    def worker(method, args):
        told[method] = args
        return answers.get(method)

    room = KVRoom(SimpleNamespace(model_config=SimpleNamespace(max_model_len=160)), 0, worker)
    # As after it has reserved room for 100 blocks.
    room._blocks, room._groups = (
        100,
        [SimpleNamespace(max_allocated_blocks_per_request=lambda _: 10)],
    )
    room.call("compile_or_warm_up_model", ())
    answer = room.call("extend_kv_cache", (asked,))
    return *told["extend_kv_cache"], answer


def test_an_extensible_cache_grows_only_to_what_the_stage_measured():
    assert extend(measured=90, asked=50) == (50, 50)
    assert extend(measured=49, asked=50) == (49, 49)
    assert extend(measured=11, asked=50) == (11, 11)
    with pytest.raises(P2PError, match=r"room for 10 KV blocks.*\(160 tokens\) needs 11"):
        extend(measured=10, asked=50)
