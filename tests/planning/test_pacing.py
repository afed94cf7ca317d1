"""The pacer on simulated rings. Times are simulated too, so no test depends on this machine."""

import random
import statistics
from dataclasses import replace
from itertools import pairwise

import pytest

from p2p.planning.cost import Load
from p2p.planning.meter import Meter
from p2p.planning.pacing import MAX_STALL_S, Pacer, max_depth
from tests.planning.simulation import Hardware, Request, Simulation, cpus, gpus, requests


def warm(hardware, **options):
    ring = Simulation(hardware, **options)
    ring.run(requests(64, wanted=4))
    return ring


def gaps(request):
    return [later - earlier for earlier, later in pairwise(request.token_times)]


def round_s(ring, count):
    """The usual time between a request's tokens, with so many running."""
    batch = requests(count, prompt=4, wanted=24)
    ring.run(batch)
    return statistics.mean(gap for request in batch[::8] for gap in gaps(request)[8:20])


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize(("count", "bits_per_s"), [(256, 1e9), (1024, 1e9), (256, 1e8)])
def test_gpus_reach_the_bound_of_latency_and_bandwidth_from_cold(stages, count, bits_per_s):
    hardware = gpus(stages, bits_per_s=bits_per_s)
    bound_s = max(stages * (0.05 + 0.012), count * 8 * hardware.token_bytes / bits_per_s)
    assert bound_s / round_s(Simulation(hardware), count) > 0.85


@pytest.mark.parametrize(
    ("rtt_s", "count", "depths"),
    [(0, 256, (2, 3, 4)), (0.1, 256, (4, 5, 6)), (0.1, 8, (2, 4, 8)), (0, 2, (1, 2))],
)
def test_no_fixed_depth_does_much_better(rtt_s, count, depths):
    paced, *fixed = (
        warm(cpus(rtt_s), fixed_depth=depth).run(requests(count, wanted=16))
        for depth in (None, *depths)
    )
    assert paced < 1.04 * min(fixed)


def test_steps_stay_even_while_requests_come_and_go():
    rng = random.Random(0)
    ring = warm(gpus(2), places=256)
    ring.run([Request(rng.randint(2, 8), rng.randint(10, 40)) for _ in range(1000)])
    middle = ring.trips[len(ring.trips) // 4 : len(ring.trips) // 2]
    sizes = [trip.work.sampled for trip in middle]
    assert statistics.stdev(sizes) < 0.25 * statistics.mean(sizes)
    queued_s = [sum(time.held_s - time.busy_s for time in trip.times) for trip in middle]
    assert statistics.mean(queued_s) < 0.004


def test_a_cold_ring_is_filled_from_the_links_round_trip():
    near, far = Pacer(2), Pacer(2)
    far.expect(0.3)
    assert far.plan(Load(64)).depth > 2 * near.plan(Load(64)).depth


def test_a_long_prompts_chunks_overlap_across_stages():
    whole = warm(cpus(0, 1e10), fixed_depth=1).run(requests(1, 2000, 1))
    assert warm(cpus(0, 1e10)).run(requests(1, 2000, 1)) < 0.68 * whole


def test_behind_a_slower_first_stage_a_prompts_last_chunks_are_its_smallest():
    ring = warm(Hardware([(0.01, 4e-4, 0), (0.01, 3e-4, 0)], 0, 1e9, 1000))
    before = len(ring.trips)
    taken_s = ring.run(requests(1, 2000, 1))
    sizes = [trip.work.tokens for trip in ring.trips[before:]]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] / 2 > sizes[-1] > 64
    assert taken_s < min(pieces * 0.01 + 0.8 + 0.01 + 0.6 / pieces for pieces in range(1, 30))


def test_prompts_fill_a_link_whose_ends_take_time_to_copy():
    ring = Simulation(replace(gpus(4), copy_s=5e-9))
    ring.run(requests(1024, wanted=8))
    before, started = len(ring.trips), ring.now
    ring.run(batch := requests(1024, wanted=30))
    took_s = max(request.token_times[0] for request in batch) - 4 * (0.05 + 0.012)
    sent = sum(trip.work.tokens for trip in ring.trips[before:] if trip.back_at <= started + took_s)
    assert sent * 8 * 10240 / 1e9 > 0.75 * took_s


def test_a_prompt_is_not_cut_where_every_piece_would_cost_a_whole_step():
    ring = warm(gpus(2, 0, 1e11))
    before = len(ring.trips)
    ring.run(requests(1, 2000, 1))
    assert len(ring.trips) == before + 1


@pytest.mark.parametrize("hardware", [cpus(0), cpus(0.1), gpus(2), gpus(4, bits_per_s=1e8)])
def test_a_long_prompt_does_not_stall_running_requests(hardware):
    ring = warm(hardware)
    usual_s = round_s(ring, 8)
    running, long = requests(8, wanted=60), Request(8000, 1, arrives_at=3 * usual_s)
    ring.run([*running, long])
    allowed_s = usual_s + max(usual_s, MAX_STALL_S)
    for request in running:
        *_, second_s, longest_s = sorted(gaps(request))
        assert second_s < 1.35 * allowed_s
        assert longest_s < 1.75 * allowed_s  # once, as the requests regroup into fewer steps
    assert long.token_times[0] - long.arrives_at < 1.5 * warm(hardware).run(requests(1, 8000, 1))


def test_a_new_request_does_not_wait_for_a_running_ones_trip():
    ring = warm(gpus(2))
    ring.pacer.plan(Load(1))
    assert ring.pacer.plan(Load(1, 1, 20)).sends(1, 0, has_prompts=True, result_is_back=False)


@pytest.mark.parametrize("slow_steps", [[0], [0, 1], [1], [5, 40]])
def test_steps_that_compile_leave_no_mark(slow_steps):
    ring = Simulation(cpus())
    ring.stalls = dict.fromkeys(slow_steps, 5.0)
    ring.run(requests(1, wanted=48))
    usual = warm(cpus())
    assert ring.pacer.round_s(1, 17) == pytest.approx(usual.pacer.round_s(1, 17), rel=0.1)
    assert ring.run(requests(128)) < 1.05 * usual.run(requests(128))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((0, 1e9), (0.1, 1e9)),
        ((0.1, 1e9), (0, 1e9)),
        ((0.1, 1e9), (0.1, 5e7)),
        ((0, 2e7), (0, 1e9)),
    ],
)
def test_the_plan_follows_a_link_that_changes(before, after):
    ring = Simulation(cpus(*before))
    round_s(ring, 128)
    ring.hardware = cpus(*after)
    assert round_s(ring, 128) < 1.06 * round_s(warm(cpus(*after)), 128)


def test_the_links_rate_and_delay_are_told_apart_though_clocks_differ_and_steps_queue():
    ring = Simulation(gpus(3, bits_per_s=1e8))
    ring.run(requests(256, wanted=6))
    token_s = 8 * 10240 / 1e8
    assert ring.pacer.ring.costs[2:4, 1] == pytest.approx([token_s] * 2, rel=0.1)
    assert ring.pacer.ring.latency_s == pytest.approx(0.15, rel=0.1)


@pytest.mark.parametrize("hardware", [cpus(), gpus(2), gpus(2, bits_per_s=1e8)])
@pytest.mark.parametrize("tokens_each", [1, 5, 33])
def test_a_trip_with_drafts_is_foreseen_from_one_plain_request(hardware, tokens_each):
    ring = Simulation(hardware)
    ring.run(requests(1))
    token_s = sum(sum(cost[1:]) for cost in hardware.stages)
    token_s += 8 * hardware.token_bytes / hardware.bits_per_s
    true_s = hardware.rtt_s + sum(cost[0] for cost in hardware.stages) + tokens_each * token_s
    assert ring.pacer.round_s(1, tokens_each) == pytest.approx(true_s, rel=0.15)


def test_a_drafters_time_sets_the_depth_but_is_no_cost_of_the_stage():
    plain, drafting = warm(gpus(2)), Simulation(gpus(2))
    drafting.draft_s = 0.05
    for ring in (plain, drafting):
        ring.run(requests(64, wanted=16))
    assert drafting.pacer.round_s(64, 1) == pytest.approx(plain.pacer.round_s(64, 1), rel=0.02)
    assert drafting.pacer.plan(Load(64)).depth <= 2 < plain.pacer.plan(Load(64)).depth


def test_lockstep_puts_everything_in_one_step_and_can_be_switched_on_a_running_ring():
    ring = warm(cpus())
    ring.pacer.fixed_depth = 1
    before = len(ring.trips)
    ring.run(requests(128, wanted=4))
    assert [trip.work.tokens for trip in ring.trips[before:]] == [128 * 20, 128, 128, 128]


def test_the_depth_keeps_under_its_ceiling_and_steps_within_their_budget():
    ring = warm(Hardware([(1e-3, 1e-4, 0)] * 2, 5.0, 1e9, 1000))
    pace = ring.pacer.plan(Load(40_000))
    assert 32 < pace.depth <= pace.room == max_depth(2)
    ring = warm(gpus(2, 0, 1e12))
    ring.pacer.token_budget = 64
    assert ring.pacer.plan(Load(256, tokens_each=2)).decodes <= 32


def test_the_meter_adds_up_what_each_stage_did():
    ring, meter = Simulation(Hardware([(0.01, 0, 0), (0.03, 0, 0)], 0, 1e9, 100)), Meter(2)
    ring.run(requests(1, prompt=20, wanted=5))
    for trip in ring.trips:
        meter.add(trip)
    assert (meter.steps, meter.tokens, meter.sent_bytes) == (5, 24, [2400, 80])
    assert meter.busy_s == pytest.approx([0.05, 0.15])
