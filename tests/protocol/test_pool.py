"""A pool's state machines, through many orders of events. The made-up workers check each step."""

from p2p.protocol.actions import SCHEDULER
from p2p.protocol.pool_messages import Pace
from tests.protocol.pool_simulation import LEADER, PoolWorld, room


def disturb(world):
    rng, members = world.rng, [name for name in world.nodes if name != LEADER]
    workers = [(n, hold) for n in world.nodes.values() for hold in n.workers if n.name != LEADER]
    match rng.choice(["join", "join", "cut", "return", "leave", "crash", "tick"]):
        case "join" if len(members) < 4:
            world.join(room(rng.randint(2, 6), rng.choice([0.3, 1, 3])))
        case "cut" if members:
            world.cut(rng.choice(members))
        case "return" if world.gone:
            world.join(None, rng.choice(list(world.gone)))
        case "leave" if members:
            world.leave(rng.choice(members))
        case "crash" if workers:
            world.crash(*rng.choice(workers))
        case _:
            world.lead(world.leader.tick(rng.choice([0.5, 6, 40])))


def test_no_order_of_joins_losses_and_departures_loses_a_request_or_uses_a_stale_frame():
    stale = plans = 0
    for seed in range(300):
        world = PoolWorld(seed, room(2) if seed % 2 else None)
        for _ in range(25):
            disturb(world)
            for _ in range(world.rng.randint(0, 25)):
                world.next_event()
        world.join(room(6))
        world.settle(600, tick_s=100)
        assert world.is_done, seed
        assert not any(node.is_leaving for node in world.nodes.values()), seed
        planned = {stage.node for stage in world.leader.plan.stages}
        assert {name for name, node in world.nodes.items() if node.workers} == planned, seed
        stale, plans = stale + world.stale, plans + world.leader.plans
    assert stale > 300
    assert plans > 900


def test_a_member_that_leaves_keeps_working_until_its_successor_has_loaded():
    world = PoolWorld(0, room(2))
    ann = world.join(room(4))
    world.settle()
    bob = world.join(room(4))
    world.settle().leave(ann)
    while ann in dict(world.cut_in_use or {}):
        assert world.next_event()
    assert world.nodes[bob].workers
    assert world.settle().cut_in_use == {LEADER: 2, bob: 4}
    assert ann not in world.nodes
    assert [name for name, _ in world.loads].count(LEADER) == 1


def test_only_a_clearly_faster_newcomer_is_brought_in():
    world = PoolWorld(0)
    ann = world.join(room(6))
    world.settle().join(room(6, 1.1))
    assert (world.settle(60).cut_in_use, world.leader.plans) == ({ann: 6}, 1)
    cat = world.join(room(6, 3))
    assert (world.settle(60).cut_in_use, world.leader.plans) == ({cat: 6}, 2)
    assert "times as fast for one request" in world.leader.why


def test_a_busy_server_takes_a_newcomer_in_one_members_place_so_that_no_other_reloads():
    world = PoolWorld(0, room(3))
    ann = world.join(room(3, 0.3))
    assert world.settle().cut_in_use == {LEADER: 3, ann: 3}
    bob = world.join(room(5, 1.8))
    for _ in range(6):
        pace = Pace(world.leader.plan.epoch, 1, 100, 1, 1, [0.001, 0.001])
        world.lead(world.leader.receive(SCHEDULER, pace))
        world.settle(5)
    assert world.cut_in_use == {LEADER: 3, bob: 3}
    assert [name for name, _ in world.loads].count(LEADER) == 1


def flap(world, name, times):
    for _ in range(times):
        world.cut(name)
        world.settle(2, tick_s=2).join(None, name)
        world.settle(2, tick_s=2)


def test_a_flapping_member_causes_no_storm_of_plans():
    world = PoolWorld(0)
    fast = world.join(room(6, 3))
    flap(world.settle(), fast, 100)
    assert world.leader.plans <= 3, "with no other, it is tried ever more rarely"
    steady = world.join(room(6))
    plans = world.settle().leader.plans
    flap(world, fast, 100)
    assert (world.cut_in_use, world.leader.plans) == ({steady: 6}, plans)
    assert world.settle(4000, tick_s=100).cut_in_use == {fast: 6}


def test_a_member_far_slower_than_it_measured_is_replaced():
    world = PoolWorld(0)
    ann = world.join(room(6))
    bob = world.settle().join(room(6, 0.8))
    for busy_s in [0.1] * 4 + [0.005] + [0.1] * 5:
        assert world.settle(10).cut_in_use == {ann: 6}
        pace = Pace(world.leader.plan.epoch, 1, 100, 1, 1, [busy_s])
        world.lead(world.leader.receive(SCHEDULER, pace))
    assert world.settle(10).cut_in_use == {bob: 6}
    assert any("times as slow as it measured" in text for text in world.said)


def test_a_member_that_is_back_before_its_layers_have_moved_keeps_them():
    world = PoolWorld(0, room(2))
    ann = world.join(room(4))
    bob = world.settle().join(room(4))
    world.settle().cut(ann)
    world.missing = lambda node, missing=world.missing: node.name != bob and missing(node)
    world.muster = lambda node, muster=world.muster: node.name != bob and muster(node)
    assert world.settle().leader.target[1 - (world.leader.target[0].node == bob)].node == bob
    world.join(None, ann)
    assert world.settle().cut_in_use == {LEADER: 2, ann: 4}
    assert len(world.loads) == 2
