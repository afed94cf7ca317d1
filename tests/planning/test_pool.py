"""Where a pool's planner puts the layers."""

import itertools
import random

import pytest

from p2p.protocol.messages import Stage, holds
from p2p.protocol.pool_messages import Pace, Path
from tests.planning.made_up import GIB, gpu, llama, members, placer

PLACER = placer(llama())


def cut(stages):
    return [(stage.node, stage.layers) for stage in stages]


def test_one_request_fills_the_fast_machine_and_many_share_the_layers_by_speed():
    pool = members({"lead": gpu(12, 3), "ann": gpu(12)})
    assert dict(cut(PLACER.best(pool, 1)))["lead"] == 27
    assert dict(cut(PLACER.best(members({"lead": gpu(40, 3), "ann": gpu(40)}), 256)))[
        "lead"
    ] in range(22, 28)


@pytest.mark.parametrize("lengths", [(256, 256), (20, 20), (3000, 1), (10**6, 1), (1, 10**6)])
def test_equal_machines_behind_a_slow_link_get_about_equal_shares(lengths):
    own, pool = placer(llama()), members({"lead": gpu(13), "ann": gpu(13)})
    for each in pool.values():
        each.presence.paths = dict.fromkeys(each.presence.paths, Path(0.1, 1e6))
    own.lengths = lengths
    assert dict(cut(own.best(pool, 256)))["lead"] in range(12, 21)  # It tries steps of a fifth.


def test_the_last_stage_gets_fewer_layers_only_if_its_head_has_work():
    def last_layers(*lengths):
        own = placer(llama(vocab_size=256_000))
        own.lengths = lengths
        return own.best(members({"lead": gpu(60), "ann": gpu(60)}), 256)[-1].layers

    assert last_layers(20, 200) < last_layers(2000, 1) == 16


def test_short_requests_get_room_for_whole_blocks_of_kv_cache():
    own, slow = placer(llama()), gpu(40, 0.2)
    own.lengths = 2, 15
    stages = own.best(members({"lead": gpu(12), "ann": slow}, lambda *_: 0.1), 1024)
    two_blocks = 32 * 4096  # of a layer
    assert all(stage.kv_bytes >= 1024 * two_blocks * stage.layers for stage in stages)


def test_a_machine_that_would_not_help_is_a_spare():
    far = lambda *pair: 0.3 if "far" in pair else 0.001  # noqa: E731
    pool = members({"lead": gpu(12), "ann": gpu(12), "slow": gpu(80, 0.01), "far": gpu(12)}, far)
    for requests in (1, 16):
        assert dict(cut(PLACER.best(pool, requests))).keys() == {"lead", "ann"}


def test_the_order_follows_the_latencies():
    places = {"lead": 0, "c": 3, "a": 1, "e": 5, "d": 4, "b": 2}  # on a circle

    def rtt_s(one, other):
        return 0.02 * min(apart := abs(places[one] - places[other]), 6 - apart)

    order = "".join(
        n[0] for n, _ in cut(PLACER.best(members(dict.fromkeys(places, gpu(2.8)), rtt_s), 1))
    )
    assert order.strip("l") in ("abcde", "edcba")


def test_two_that_cannot_reach_each_other_are_not_neighbours():
    def rtt_s(*pair):
        return None if set(pair) == {"ann", "bob"} else 0.01

    pool = members({"ann": gpu(6), "bob": gpu(6), "cat": gpu(6)}, rtt_s)
    assert cut(PLACER.best(pool, 1))[1][0] == "cat"
    pool = members({"ann": gpu(9), "bob": gpu(9)}, rtt_s)
    assert PLACER.best(pool, 1) is None
    assert "cannot reach each other" in PLACER.lack(pool)


def test_each_gpu_of_a_machine_can_be_a_stage():
    stages = PLACER.best(members({"ann": [gpu(8), gpu(8)], "bob": gpu(8)}, lambda *_: 0.02), 1)
    assert sorted((stage.node, stage.device) for stage in stages) == [("ann", 0), ("ann", 1)]


@pytest.mark.parametrize("requests", [1, 64])
def test_on_random_pools_it_is_near_the_best_of_every_order_and_cut(requests):
    rng, small = random.Random(requests), placer(llama(8))
    for _ in range(8):
        machines = {
            name: gpu(rng.uniform(1.5, 5), rng.uniform(0.3, 3)) for name in ("lead", "a", "b")
        }
        apart_s = rng.choice([0.001, 0.04])
        pool = members(machines, lambda *_, rtt_s=apart_s: rtt_s)
        every = [
            small.fitted(
                pool,
                tuple(Stage(n, b - a) for n, a, b in zip(order, (0, *at), (*at, 8), strict=True)),
            )
            for size in (1, 2, 3)
            for order in itertools.permutations(pool, size)
            for at in itertools.combinations(range(1, 8), size - 1)
        ]
        best = max(small.rate(pool, stages, requests) for stages in every if stages)
        assert small.rate(pool, small.best(pool, requests), requests) > 0.93 * best


def running(pool, stages):
    for node, hold in holds(stages):
        pool[node].presence.running, pool[node].presence.parts = (hold,), frozenset(hold.layers)
    return stages


def test_after_a_loss_survivors_keep_their_layers_and_only_the_lost_ones_move():
    pool = members({name: gpu(9) for name in ("a", "b", "c", "cold", "warm")})
    former = running(pool, PLACER.fitted(pool, (Stage("a", 10), Stage("b", 12), Stage("c", 10))))
    pool["warm"].presence.parts = frozenset(range(10, 22))
    del pool["b"]
    assert PLACER.fitted(pool, former) is None
    assert cut(PLACER.repair(pool, former)) == [("a", 10), ("warm", 12), ("c", 10)]
    del pool["warm"], pool["cold"]
    (_, first), (_, second) = cut(PLACER.repair(pool, former))
    assert min(first, second) >= 10
    del pool["c"]
    assert PLACER.repair(pool, former) is None


def test_what_is_lacking_is_named_and_is_enough():
    pool = members({"ann": gpu(6)})
    assert PLACER.lack(pool).startswith("Waiting for 8.3 GiB more memory. The model needs 14.0 GiB")
    assert PLACER.best(members({"ann": gpu(6), "bob": gpu(8.4)}), 1)
    assert "No member offers the 6" in PLACER.lack(members({"ann": gpu(0.1)}))
    pool["ann"].presence.disk_bytes = GIB
    assert "ann has only 1.0 GiB of disk" in PLACER.lack(pool)
    quantized = placer(llama(quantization_config={"quant_method": "fbgemm_fp8"}))
    pool = members({"ann": gpu(99, is_cpu=True)})
    assert quantized.best(pool, 1) is None
    assert "only on GPUs" in quantized.lack(pool)


def test_a_stage_counts_as_slow_only_against_the_others():
    pool = members({"a": gpu(9), "b": gpu(9)})
    stages = PLACER.fitted(pool, (Stage("a", 16), Stage("b", 16)))
    assert max(PLACER.slowness(pool, stages, Pace(1, 1, 100, 1, 1, [0.1, 0.1]))) < 1.1
    assert PLACER.slowness(pool, stages, Pace(1, 1, 100, 1, 1, [0.012, 0.1]))[1] > 7


def keeping_ends():
    own = placer(llama())
    own.keeps_ends = own.is_halved = True
    return own


@pytest.mark.parametrize("seed", range(20))
def test_a_leader_that_keeps_the_ends_has_them_in_every_plan(seed):
    rng, own = random.Random(seed), keeping_ends()
    machines = {
        f"m{n}": gpu(rng.uniform(5, 20), rng.uniform(0.5, 3)) for n in range(rng.randint(4, 7))
    }
    pool = members(machines | {"lead": [gpu(rng.uniform(1, 4), rng.uniform(0.1, 2))] * 2})
    requests = rng.choice([1, 64])
    best = own.best(pool, requests)
    rest = {name: member for name, member in pool.items() if name != best[1].node}
    for stages in (best, own.repair(rest, best), own.swap(pool, best, requests) or best):
        assert [stage.node for stage in stages].count("lead") == 2
        assert stages[0].node == stages[-1].node == "lead"
        assert own.fitted(pool, stages) == stages
    assert own.fitted(pool, PLACER.best(members(machines), requests)) is None
    assert own.cannot_keep_ends(pool) is None


def test_the_halves_of_a_device_are_together_no_faster_than_it():
    stages = keeping_ends().best(members({"lead": [gpu(20)] * 2, "ann": gpu(40)}), 256)
    assert dict(cut(stages))["ann"] in range(15, 20)


@pytest.mark.parametrize("seed", range(12))
def test_the_cut_round_a_member_is_near_the_best_of_all(seed):
    """Also where both halves are short of KV cache, so that neither gains by shrinking alone."""
    rng, own = random.Random(seed), keeping_ends()
    half = gpu(rng.uniform(4, 8), speed := rng.uniform(0.01, 0.05), is_cpu=seed % 2 == 0)
    other = gpu(rng.uniform(8, 16), speed * rng.uniform(0.5, 1.5), is_cpu=half.is_cpu)
    pool = members({"lead": [half] * 2, "ann": other}, lambda *_: 0.1)
    every = (
        own.fitted(pool, (Stage("lead", a), Stage("ann", b - a), Stage("lead", 32 - b, device=1)))
        for a, b in itertools.combinations(range(1, 32), 2)
    )
    best = max(own.rate(pool, stages, 256) for stages in every if stages)
    assert own.rate(pool, own.best(pool, 256), 256) > 0.99 * best


def test_a_leader_with_no_room_for_the_ends_says_so_and_one_with_room_waits():
    own = keeping_ends()
    assert "--share-text" in own.cannot_keep_ends(members({"lead": [gpu(0.5)] * 2, "ann": gpu(80)}))
    waiting = members({"lead": [gpu(1)] * 2, "ann": gpu(4)})
    assert (own.best(waiting, 1), own.cannot_keep_ends(waiting)) == (None, None)
    assert own.lack(waiting).startswith("Waiting for")
