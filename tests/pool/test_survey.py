"""What a member makes of its path to another."""

import math
import queue
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from p2p.node.pool import survey
from p2p.protocol import messages


class NewConnection:
    """Its window starts at ten packets, and grows by what it has sent."""

    def __init__(self, rtt_s, bytes_per_s):
        self.rtt_s, self.bytes_per_s, self.window, self.now = rtt_s, bytes_per_s, 12_000, 0.0

    def ask(self, _node, question):
        size = messages.decode(question).size
        trips = math.ceil(math.log2(1 + size / self.window))
        self.now += self.rtt_s + max((trips - 1) * self.rtt_s, size / self.bytes_per_s)
        self.window += size
        (answer := Future()).set_result((b"", True))
        return answer


@pytest.mark.parametrize("rtt_s", [0.001, 0.04, 0.11, 0.25])
@pytest.mark.parametrize("bytes_per_s", [2.5e5, 2.5e6, 1e7])
def test_a_distant_path_is_not_taken_for_a_slow_one(monkeypatch, rtt_s, bytes_per_s):
    path, done = NewConnection(rtt_s, bytes_per_s), queue.Queue()
    monkeypatch.setattr(survey, "time", SimpleNamespace(monotonic=lambda: path.now))
    timing = survey.Survey(path.ask, lambda: done.put(None))
    timing.cover(["ann"])
    done.get(timeout=60)
    assert timing.paths["ann"].bytes_per_s == pytest.approx(bytes_per_s, rel=0.2)
    assert path.now < 10
