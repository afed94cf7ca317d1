"""A request's tree at both ends of a ring in memory, whose stages hold one path of KV."""

import random
from collections import deque

import pytest

from p2p.planning.overlap import Overlap, WindowCosts
from p2p.planning.tree import Tree

FAR = WindowCosts([0.12 + 0.001 * n for n in range(6)], [0.01] * 6)
NEAR = WindowCosts([0.02 + 0.004 * n for n in range(6)], [0.01 + 0.002 * n for n in range(6)])
PROMPT, LENGTH = [1, 2], 40


def model(tokens):
    return hash(tuple(tokens)) % 3


def run(seed, flips=0.0):
    """Random drafts, and results at random times. Returns the tokens, and the windows skipped."""
    rng, tokens, cache = random.Random(seed), [*PROMPT, model(PROMPT)], PROMPT[:]
    leader, stage = Overlap(2, tokens[-1], LENGTH - 2), Tree(2, tokens[-1])
    results, skipped = deque(), 0
    while len(tokens) < LENGTH:
        node = leader.root
        for token in rng.choices(range(3), k=rng.randint(0, 8)):
            node = node.child(token)
            node.chance = rng.random()
        if (leader.is_stalled or rng.random() < 0.7) and (window := leader.choose(FAR, 1, 1)):
            assert 1 <= len(window.tokens) <= FAR.longest and window.leaf.position <= LENGTH - 2
            assert window.start >= leader.settled
            leader.send(window, FAR, 1)
            sampled, arrived = [], stage.follow(window.start, window.tokens)
            if stage.is_wasted(arrived):
                skipped += 1
            else:
                cache[window.start :] = window.tokens
                for end in range(window.start + 1, len(cache) + 1):
                    sampled.append(model(cache[:end]))
                    if end < len(tokens) and rng.random() < flips:
                        sampled[-1] += 1
                    if cache[end : end + 1] != sampled[-1:]:
                        break
                stage.advance(arrived, sampled, print)
            results.append(sampled)
            assert cache[: leader.settled] == tokens[: leader.settled]
        else:
            tokens += [node.token for node in leader.receive(results.popleft(), print)]
    return tokens, skipped


@pytest.mark.parametrize("flips", [0, 0.2], ids=["exact", "near-ties"])
def test_no_order_of_windows_and_results_changes_a_token_or_settles_wrong_kv(flips):
    expected = PROMPT[:]
    while len(expected) < LENGTH:
        expected.append(model(expected))
    runs = [run(seed, flips) for seed in range(300)]
    assert all(tokens == expected for tokens, _ in runs)
    assert sum(skipped for _, skipped in runs) > 300


def with_a_branch(chance):
    tree = Overlap(0, 7, 99)
    for node in tree.root.down([1, 2, 3]).since(1):
        node.chance = 0.8
    tree.root.child(9).chance = chance
    return tree


def test_the_likeliest_path_goes_first_and_a_branch_begins_where_it_parts():
    tree = with_a_branch(0.1)
    tree.send(first := tree.choose(FAR, 1, 1), FAR, 1)
    branch = tree.choose(FAR, 1, 1.01)
    assert (first.tokens, branch.start, branch.tokens) == ([7, 1, 2, 3], 1, [9])


@pytest.mark.parametrize("costs, after_s", [(NEAR, 0.02), (FAR, 0.123)])
def test_a_branch_stays_home_if_it_would_save_less_than_it_may_delay(costs, after_s):
    tree = with_a_branch(0.1)
    tree.send(tree.choose(costs, 1, 1), costs, 1)
    assert tree.choose(costs, 1, 1 + after_s) is None


def test_only_a_ring_with_places_to_spare_has_room():
    assert [FAR.have_room_for(requests) for requests in (1, 6, 7)] == [True, True, False]
    assert [NEAR.have_room_for(requests) for requests in (1, 2)] == [True, False]
