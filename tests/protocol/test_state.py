"""The ring's state machine, several at a time, through seeded random orders of events."""

import pytest

from p2p.protocol import messages as m
from p2p.protocol.actions import SCHEDULER
from p2p.protocol.state import MAX_RESTARTS, RESTARTS_WITHIN_S
from tests.protocol.simulation import World


def damage(world):
    rng = world.rng
    node = rng.choice(list(world.nodes.values()))
    match rng.choice(["kill", "stop", "crash", "crash", "cut", "cut", "garble", "misfit"]):
        case "kill":
            world.kill(node)
        case "stop":
            world.do(node, node.state.leave(m.Abort("stopped.", "stopped", node.rank)))
        case "crash" if node.workers:
            world.crash(node, rng.choice(list(node.workers)))
        case "cut" if world.links:
            rng.choice(world.links).cut(rng)
        case "garble" if node.links:
            other, _ = rng.choice(list(node.links.values()))
            world.do(node, node.state.garbled(other.id, "a bad message."))
        case "misfit" if node.rank:
            world.kill(node)
            world.start(node.rank, fits=False)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_in_any_order_of_joins_losses_and_late_frames_every_request_is_answered(size):
    """The workers and the scheduler assert that no frame of a void plan is ever used."""
    stale = recovered = 0
    for seed in range(750):
        world = World(seed, size, stages_on_leader=3 if size == 1 else 1)
        for _ in range(world.rng.randint(10, 60) * size):
            if (missing := set(range(size)) - world.nodes.keys()) and world.rng.random() < 0.2:
                world.start(world.rng.choice(sorted(missing)))
            elif world.nodes and world.rng.random() < 0.1 / size:
                damage(world)
            for _ in range(3):
                world.next_event()
        # Nodes that had not run stop at another's error. Someone starts them again.
        for _ in range(5):
            world.settle().start_all()
        assert world.is_done, seed
        assert len({node.state.plan.epoch for node in world.nodes.values()}) == 1, seed
        assert all(node.state.loss is None for node in world.nodes.values()), seed
        stale, recovered = stale + world.stale, recovered + (len(world.loads) > size + 2)
    assert stale > 500 and recovered > 100


@pytest.fixture
def ring():
    return World(0, 4).start_all()


def test_survivors_keep_their_links_and_their_workers(ring):
    kept = [link for link in ring.links if ring.nodes[2] not in link.ends]
    ring.loads.clear()
    ring.kill(ring.nodes[2])
    ring.settle().start_all()
    assert ring.loads == [(ring.nodes[2].id, 2)]
    assert all(link in ring.links and not link.is_cut for link in kept)


def test_a_newcomer_that_does_not_fit_is_told_and_the_others_wait(ring):
    ring.kill(ring.nodes[1])
    ring.start(1, fits=False)
    misfit = ring.nodes[1]
    assert set(ring.settle().nodes) == {0, 2, 3} and misfit.failure == "a node does not fit."
    assert ring.start_all().nodes[0].state.loss is None


def test_a_misfit_at_the_start_stops_every_node_with_the_reason():
    world = World(0, 3)
    for rank in range(3):
        world.start(rank, fits=rank != 2)
    nodes = list(world.nodes.values())
    world.settle()
    assert [node.failure for node in nodes] == ["a node does not fit."] * 3


@pytest.mark.parametrize("relief", ["none", "time", "pardon"])
def test_a_node_gives_up_on_a_worker_that_keeps_crashing(ring, relief):
    node = ring.nodes[1]
    for _ in range(MAX_RESTARTS):
        ring.crash(node, 1)
        ring.settle()
    if relief == "time":
        node.state.ran(RESTARTS_WITHIN_S)
    elif relief == "pardon":
        ring.take(ring.nodes[0], SCHEDULER, m.Pardon())
    ring.settle().crash(node, 1)
    assert set(ring.settle().nodes) == ({0, 2, 3} if relief == "none" else {0, 1, 2, 3})


def test_the_wait_for_a_lost_node_ends_and_names_it(ring):
    ring.kill(ring.nodes[3])
    leader = ring.settle().nodes[0]
    assert leader.state.waited(1e8, "it gave up.") == []
    ring.do(leader, leader.state.waited(1e9, "it gave up."))
    assert leader.failure == "rank 3 is gone: it went. Then it gave up."


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("farewell", [m.Finish(), m.Abort("NaN.", "final")])
def test_the_end_of_a_run_reaches_every_node_and_none_blames_a_neighbour(seed, farewell):
    ring = World(seed, 5).start_all()
    nodes = list(ring.nodes.values())
    ring.take(ring.nodes[0], SCHEDULER, farewell)
    assert not ring.settle().nodes
    assert {node.failure for node in nodes} == {getattr(farewell, "reason", None)}


@pytest.mark.parametrize(
    ("kind", "stage", "sender", "receiver"),
    [
        *[(m.Step, 1, 2, 1), (m.Step, 3, 0, 3), (m.Step, 0, 3, 0), (m.Step, 9, 0, 1)],
        *[(m.Step, 2, 1, 0), (m.Call, 2, 1, 2), (m.Call, 2, 0, 1)],
        *[(m.Result, 1, 1, 0), (m.Reply, 2, 1, 0), (m.Reply, 1, 1, 2)],
    ],
)
def test_a_frame_from_a_node_that_has_no_business_sending_it_is_refused(
    ring, kind, stage, sender, receiver
):
    state = ring.nodes[receiver].state
    with pytest.raises(m.ProtocolError, match="not its to send"):
        state.route(ring.nodes[sender].id, m.Header(kind, state.plan.epoch, stage))


@pytest.mark.parametrize(
    ("message", "sender", "receiver"),
    [
        (m.Plan(1, ()), 1, 2),
        (m.Finish(), 1, 0),
        (m.Pardon(), 2, 1),
        (m.Assignment((1,), "/etc", {}, None), 0, 1),
    ],
)
def test_an_order_from_the_wrong_node_only_starts_a_new_epoch(ring, message, sender, receiver):
    node, epoch = ring.nodes[receiver], ring.nodes[0].state.plan.epoch
    ring.take(node, ring.nodes[sender].id, message)
    assert (
        f"rank {sender} sent rank {receiver} a {type(message).__name__}" in node.state.loss.reason
    )
    assert ring.settle().nodes[receiver].state.plan.epoch > epoch and len(ring.nodes) == 4


def test_a_peers_reason_cannot_drive_the_terminal(ring):
    leader = ring.nodes[0]
    ring.take(leader, ring.nodes[1].id, m.Abort("rank 1 \x1b[2Jfailed", "final"))
    assert leader.failure == "rank 1  [2Jfailed"
