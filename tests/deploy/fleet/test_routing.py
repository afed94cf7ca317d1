from collections import Counter
from dataclasses import dataclass, field

from p2p.deploy.fleet.routing import Prefixes, choose, marks_of

MANUAL = b"The manual says so. " * 200


@dataclass(eq=False)
class Replica:
    load: int = 0
    is_full: bool = False
    prefixes: Prefixes = field(default_factory=Prefixes)


def send(replicas, prompt):
    replica = choose(replicas, marks_of(prompt))
    replica.load += 1
    replica.prefixes.add(marks_of(prompt))
    return replica


def test_a_short_prefix_is_not_worth_any_imbalance():
    replicas = [Replica(), Replica()]
    assert [send(replicas, b"Hello there") for _ in range(2)] == replicas


def test_a_prefix_that_all_requests_share_still_spreads():
    replicas = [Replica() for _ in range(4)]
    counts = Counter(send(replicas, MANUAL + b"%d" % number) for number in range(400))
    assert sorted(counts.values()) == [100] * 4


def test_the_longest_shared_prefix_wins_until_its_replica_is_far_busier():
    short, long = Replica(), Replica()
    send([short], MANUAL[:600] + b"x" * 4000)
    send([long], MANUAL)
    assert [send([short, long], MANUAL) for _ in range(8)] == [long] * 7 + [short]


def test_a_replica_with_a_full_cache_comes_last():
    full, busy = Replica(is_full=True), Replica(load=50)
    assert send([full], MANUAL) is full and send([full, busy], MANUAL) is busy


def test_old_prefixes_are_forgotten():
    prefixes = Prefixes()
    prefixes.add(marks_of(MANUAL))
    prefixes.add(tuple(range(20_000)))
    assert prefixes.shared(marks_of(MANUAL)) == 0
