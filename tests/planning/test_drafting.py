"""What is drafted, and how much of it is sent."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.planning import lookup
from p2p.planning.drafting import (
    LOOKUP_PRIOR,
    MODEL_PRIOR,
    Calibration,
    DrafterTime,
    DraftLengths,
    Odds,
)
from p2p.planning.lookup import LONGEST_MATCH, Lookup

ALLOWED = range(1, 17)


def far(length):
    return 0.12 + 0.002 * length


def saturated(length):
    return 0.02 + 0.2 * (1 + length)


def trained(chance, prior=MODEL_PRIOR):
    odds, rng = Odds(prior), random.Random(0)
    for _ in range(500):
        odds.record(0, 8, next(n for n in range(9) if n == 8 or rng.random() > chance))
    return odds


def by_hand(tokens, most):
    for size in range(min(LONGEST_MATCH, len(tokens) - 1), 0, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * most)[:most], size
    return [], 0


@given(st.lists(st.lists(st.sampled_from([0, 1, 0xD800, 262143]), min_size=1), min_size=1))
def test_a_lookup_continues_the_latest_of_the_longest_matches(pieces):
    finder, tokens = Lookup(), []
    for piece in pieces:
        tokens += piece
        assert finder.draft(tokens, 5) == by_hand(tokens, 5)


def test_a_lookup_forgets_what_lies_beyond_its_window(monkeypatch):
    monkeypatch.setattr(lookup, "WINDOW_TOKENS", 10)
    finder = Lookup()
    assert finder.draft([*range(8), 0], 2) == ([1, 2], 1)
    assert finder.draft([*range(8), 0, 20, 21, 22, 1], 2) == ([], 0)


def test_other_continuations_come_commonest_first():
    finder = Lookup()
    [taken], _ = finder.draft([1, 5, 1, 6, 0, 1, 6, 2, 1, 7, 1], 1)
    assert (taken, finder.others(taken, 2, 2)) == (7, [[6, 2], [5, 1]])


@pytest.mark.parametrize("chance", [0.3, 0.6, 0.9])
def test_the_odds_follow_what_was_accepted(chance):
    assert trained(chance).chance(0) == pytest.approx(chance, abs=0.08)


def test_drafts_grow_with_the_acceptance_rate():
    lengths = [DraftLengths(trained(p), ALLOWED, far).at(0) for p in (0.0, 0.3, 0.6, 0.95)]
    assert lengths[0] == 0
    assert lengths == sorted(set(lengths))


def test_a_ring_that_is_busy_anyway_drafts_nothing():
    assert DraftLengths(trained(0.9), ALLOWED, saturated).at(0) == 0


def test_a_longer_match_earns_a_longer_draft():
    lengths = DraftLengths(Odds(LOOKUP_PRIOR), ALLOWED, far)
    assert lengths.at(1) < lengths.at(4) < lengths.at(LONGEST_MATCH)


def test_only_allowed_lengths_are_chosen():
    assert DraftLengths(trained(0.95), [1, 2, 6], far).at(0) == 6


def test_guessing_that_was_given_up_is_tried_again_after_a_while():
    odds, plans = trained(0.0), 0
    while not DraftLengths(odds, ALLOWED, far).at(0):
        odds.fade()
        plans += 1
    assert 10 < plans < 500


def test_confidence_comes_to_mean_what_was_accepted_at_it():
    calibration = Calibration()
    for _ in range(100):
        calibration.record(np.array([0.3, 1.0, 0.6]), accepted=1)
    unsure, sure, unjudged = calibration.chances(np.array([0.3, 1.0, 0.6]))
    assert unsure > 0.9 and sure < 0.1
    assert unjudged == Calibration().chances(np.array([0.6]))
    assert calibration.mean == pytest.approx(0.5, abs=0.01)


def test_a_drafters_time_ignores_a_slow_first_pass_and_is_kept_for_each_load():
    time = DrafterTime()
    time.record(1, 5.0)
    assert time.pass_s(1) == 0
    for requests, pass_s in [(1, 0.01), (1, 0.01), (200, 0.1), (200, 0.1), (200, 0.1)]:
        time.record(requests, pass_s)
    assert [time.pass_s(requests) for requests in (1, 20, 256)] == [0.01, 0.01, 0.1]
