import pytest

from p2p.ring.pacing import Pacer, max_depth
from p2p.ring.stamps import StageTime


def settled(busy_s, transit_s, queued_s=0.0, **options):
    pacer = Pacer(len(busy_s), **options)
    times = [StageTime(busy, busy + queued_s) for busy in busy_s]
    for _ in range(50):
        pacer.observe(sum(time.held_s for time in times) + transit_s, times)
    return pacer


def test_before_any_step_there_is_one_for_each_stage():
    assert Pacer(3).depth == 3


@pytest.mark.parametrize(
    ("busy_s", "transit_s", "depth"),
    [
        ([0.1, 0.1], 0.001, 2),
        ([0.1, 0.1], 0.1, 3),
        ([0.01, 0.01], 0.1, 12),
        ([0.01, 0.1, 0.01], 0, 3),
        ([0.001, 0.001], 1, max_depth(2)),
    ],
)
def test_steps_in_flight_cover_the_time_on_the_links(busy_s, transit_s, depth):
    assert settled(busy_s, transit_s).depth == depth


def test_time_in_a_stages_queue_is_not_taken_for_distance():
    assert settled([0.1, 0.1], 0, queued_s=1).depth == 2


def test_lockstep_puts_everything_in_one_step():
    pacer = settled([0.01, 0.01], 0.1, fixed_depth=1)
    assert (pacer.depth, pacer.decodes_per_step(128), pacer.prefill_per_step(8192)) == (
        1,
        128,
        8192,
    )


def test_requests_are_shared_between_the_steps():
    assert settled([0.1, 0.1], 0.1).decodes_per_step(128) == 43
