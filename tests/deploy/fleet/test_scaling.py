import itertools

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.fleet_day import HOUR_S, POLICY, bursty_day, simulate
from p2p.deploy.fleet.scaling import Decision, Load, Policy, backoff_s, decide

FOUR = Policy(max_replicas=4, target_requests=10, scale_up_after_s=10, scale_down_after_s=100)


def changes(loads, policy=FOUR):
    """The seconds at which the number of replicas changes, with the new number."""
    decision, found = Decision(0), []
    for now, load in enumerate(loads):
        load = load if isinstance(load, Load) else Load(load)
        before, decision = decision, decide(policy, decision, load, now)
        if decision.replicas != before.replicas:
            found.append((now, decision.replicas))
    return found


def test_the_first_replica_starts_at_once_and_the_rest_when_the_load_lasts():
    assert changes([0] * 5 + [25] * 20 + [0] * 200) == [(5, 1), (15, 3), (125, 0)]


def test_a_short_spike_or_lull_changes_nothing():
    assert changes(([5] * 30 + [500] * 9 + [0] * 99) * 3) == [(0, 1)]


def test_one_request_now_and_then_keeps_the_last_replica():
    assert changes([40] * 20 + ([0] * 80 + [1]) * 9) == [(0, 1), (10, 4), (120, 1)]


def test_a_load_that_swings_about_a_threshold_does_not_flap():
    assert changes(([21] * 200 + [15] * 200) * 5) == [(0, 1), (10, 3)]


def test_a_full_cache_adds_one_replica_and_waits_for_it():
    full = [Load(2, kv_use=0.95)] * 11 + [Load(2, kv_use=0.95, starting=1)] * 300
    assert changes([*full, *[Load(2, kv_use=1.9)] * 11]) == [(0, 1), (10, 2), (321, 3)]


def test_a_cache_that_would_not_fit_in_fewer_replicas_keeps_them():
    assert changes([20] * 11 + [Load(2, kv_use=1.0)] * 300) == [(0, 1), (10, 2)]


def test_listed_replicas_take_their_share_first():
    assert changes([Load(10, listed=1)] * 50 + [Load(25, listed=1)] * 50) == [(60, 2)]


@given(
    st.lists(st.tuples(st.integers(0, 60), st.floats(0, 4), st.integers(1, 150)), max_size=8),
    st.integers(0, 2),
)
def test_any_load_stays_within_bounds_and_no_stop_comes_soon_after_a_change(spells, least):
    policy = Policy(least, 4, 10, scale_down_after_s=100)
    loads = [each for n, kv, seconds in spells for each in [Load(n, kv)] * seconds]
    found = changes([*loads, *[0] * 205], policy)
    assert all(least <= count <= 4 for _, count in found)
    assert (found[-1][1] if found else 0) == least
    for (then, before), (now, after) in itertools.pairwise(found):
        assert after > before or now - then >= 100


def test_a_bursty_morning_is_answered_whole_on_under_half_of_always_on():
    requests = [each for each in bursty_day(seed=0) if each[0] < 10 * HOUR_S]
    morning = simulate(POLICY, requests, 10 * HOUR_S)
    assert len(morning.waits_s) == len(requests)
    assert sum(took for _, took in requests) / POLICY.target_requests < morning.replica_s
    assert morning.replica_s < 0.5 * POLICY.max_replicas * 10 * HOUR_S
    assert morning.waits_s[0] > 299


def test_the_wait_after_crashes_doubles_up_to_ten_minutes():
    assert [backoff_s(n) for n in (0, 1, 2, 3, 4, 9, 10**6)] == [0, 0, 5, 10, 20, 600, 600]
