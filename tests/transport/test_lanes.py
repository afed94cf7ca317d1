"""How many connections a link uses, and what goes by each."""

from collections import Counter

import pytest

from p2p.transport.lanes import LOSSY_S, MAX_DOUBLED_BYTES, MAX_LANES, Lanes
from p2p.transport.windows import Path

RTT_S = 0.1


class Played:
    """Lanes whose connections each send a window in every round trip, if they have that much."""

    def __init__(self, rtt_s=RTT_S):
        self.lanes, self.rtt_s, self.now = Lanes(4), rtt_s, 1.0
        self.windows, self.waiting, self.sent, self.lost = [40_000] * 4, *map(Counter, [()] * 3)
        self.run(1, 0)

    def run(self, trips, size, loss=0.0, queue_s=0.0):
        for _ in range(trips):
            count, dealt = self.lanes.deal(size, self.now)
            self.now += self.rtt_s
            for lane, _ in dealt:
                self.waiting[lane] += size // count + 1
            while len(self.windows) < self.lanes.wanted:
                self.windows.append(40_000)
                self.lanes.add()
            paths = []
            for lane, window in enumerate(self.windows):
                self.waiting[lane] -= (left := min(window, self.waiting[lane]))
                self.sent[lane] += left
                self.lost[lane] += int(left * loss)
                counts = self.sent[lane], 0, "", self.lost[lane]
                paths.append(Path(True, self.rtt_s + queue_s, window, *counts))
            self.lanes.look(paths, self.rtt_s, self.now)
        return self

    def copies(self, size):
        count, dealt = self.lanes.deal(size, self.now)
        assert len(set(dealt)) == len(dealt) and {n for _, n in dealt} == set(range(count))
        return len(dealt) / count


def test_loss_with_no_queue_brings_more_connections_and_a_queue_takes_them_away():
    played = Played().run(30, 2_000_000, loss=0.001)
    assert played.lanes.wanted == MAX_LANES
    assert played.run(45, 2_000_000, loss=0.001, queue_s=0.05).lanes.wanted == 4


@pytest.mark.parametrize(
    "size, signs",
    [
        (2_000_000, {}),
        (2_000_000, {"loss": 0.001, "queue_s": 0.05}),
        (2_000_000, {"loss": 0.2}),
        (5_000, {"loss": 0.01}),
    ],
    ids=["clean", "full", "full with a short queue", "little to send"],
)
def test_no_connection_is_added_where_it_would_not_help(size, signs):
    assert Played().run(30, size, **signs).lanes.wanted == 4


def test_a_small_frame_goes_twice_only_for_a_while_after_a_loss_on_a_far_link_with_room():
    played = Played().run(3, 5000)
    assert played.copies(5000) == 1
    assert played.run(3, 5000, loss=0.01).copies(5000) == 2
    assert played.copies(MAX_DOUBLED_BYTES + 1) == 1
    assert played.run(10, 5000, queue_s=0.05).copies(5000) == 1
    assert played.run(2, 5000).copies(2000) == 2
    assert played.copies(50_000) == 1
    assert played.run(30, 5000).copies(50_000) == 2
    assert played.run(int(LOSSY_S / RTT_S), 5000).copies(5000) == 1
    assert Played(rtt_s=0.001).run(3, 5000, loss=0.01).copies(5000) == 1


def test_a_connection_gets_as_much_as_its_window_can_carry():
    played = Played()
    played.windows[2] = 120_000
    played.run(50, 200_000, loss=0.001, queue_s=0.05).run(50, 200_000)
    assert played.sent[2] > 2 * played.sent[1] and max(played.waiting.values()) < 120_000
