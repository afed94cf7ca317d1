"""When a link sends padding, and what its heartbeats tell it."""

from dataclasses import replace

import pytest

from p2p.transport.heartbeat import BEAT, QUIET_SAMPLES, SAMPLES, Heartbeat
from p2p.transport.windows import BUDGET_BYTES, FULL_REST_S, REST_S, Path, Windows, burst_bytes

RTT_S = 0.1
COLD = Path(direct=True, rtt_s=RTT_S, window_bytes=12_000, sent_bytes=0, losses=0)
OPEN = replace(COLD, window_bytes=400_000)


def open_up(windows, path, now):
    """Play slow start until the padding stops. Returns the path then."""
    while sizes := windows.padding([path], RTT_S, 0, now):
        sent, window = path.sent_bytes + sizes[0], path.window_bytes + sizes[0]
        path, now = replace(path, sent_bytes=sent, window_bytes=window), now + RTT_S
    return path


def test_only_a_small_window_on_a_long_link_is_padded():
    assert list(Windows(0).padding([OPEN, COLD], RTT_S, 0, 0)) == [1]
    assert not Windows(0).padding([replace(COLD, rtt_s=0.001)], 0.001, 0, 0)


def test_padding_stops_once_a_frame_of_ten_packets_goes_unpaced():
    path = open_up(Windows(0), COLD, 0)
    assert burst_bytes([COLD], RTT_S) < 2000 < 12_000 <= burst_bytes([path], RTT_S)
    assert path.sent_bytes < 500_000


def test_padding_that_has_not_left_gets_no_more_behind_it():
    windows = Windows(0)
    assert windows.padding([COLD], RTT_S, 0, 0)
    assert not windows.padding([COLD], RTT_S, 0, 0.05)


@pytest.mark.parametrize(("sign", "rest_s"), [({"losses": 1}, REST_S), ({"rtt_s": 1}, FULL_REST_S)])
def test_a_loss_or_a_queue_stops_the_padding_for_a_while(sign, rest_s):
    windows = Windows(0)
    windows.padding([COLD], RTT_S, 0, 0)
    assert not windows.padding([replace(COLD, sent_bytes=12_000, **sign)], RTT_S, 0, 0.1)
    assert not windows.padding([COLD], RTT_S, 0, rest_s - 1)
    assert windows.padding([COLD], RTT_S, 0, rest_s + 1)


def test_a_window_that_is_cut_again_and_again_costs_an_idle_link_under_100_mb_a_day():
    windows = Windows(0)
    padded = sum(open_up(windows, COLD, now).sent_bytes for now in range(0, 86_400, 20))
    assert BUDGET_BYTES < padded < 100e6


def exchange(ours, theirs, beats, rtt_s, now, bytes_a_beat=0):
    """The two clocks are far apart, and the peer answers a while after it hears."""
    for number in range(beats):
        at = now + number / 2
        theirs.hear(ours.beat(at), at + 5000 + rtt_s / 2, 0)
        ours.hear(theirs.beat(at + 5000.2), at + 0.2 + rtt_s / 2, int(at * 2 * bytes_a_beat))


def test_a_longer_round_trip_shows_soon_on_a_quiet_link_and_a_queue_does_not():
    ours, theirs = Heartbeat(), Heartbeat()
    ours.smoothed_rtt_s = 0.08
    exchange(ours, theirs, 5, 0.02, now=10)
    exchange(ours, theirs, SAMPLES - 1, 0.15, now=20, bytes_a_beat=10**6)
    assert ours.rtt_s == pytest.approx(0.02, abs=1e-5)
    exchange(ours, theirs, QUIET_SAMPLES, 0.1, now=40)
    assert ours.rtt_s == pytest.approx(0.1, abs=1e-5)


def test_heartbeats_that_waited_for_a_held_gil_do_not_lengthen_the_round_trip():
    ours, theirs = Heartbeat(), Heartbeat()
    ours.smoothed_rtt_s = 0.1
    exchange(ours, theirs, 10, 0.1, now=10)
    for number in range(10):
        ours.hear(theirs.beat(5015.2 + number / 2), 20, 0)
    assert ours.rtt_s == pytest.approx(0.1, abs=1e-5)


def test_the_sender_learns_how_fast_its_large_frames_arrive():
    ours, theirs = Heartbeat(), Heartbeat()
    theirs.time_frame(1000, 1)
    exchange(ours, theirs, 1, 0.1, now=10)
    assert ours.bytes_per_s is None
    theirs.time_frame(1_000_000, 0.08)
    exchange(ours, theirs, 1, 0.1, now=11)
    assert ours.bytes_per_s == pytest.approx(12.5e6)


@pytest.mark.parametrize(
    "beat", [b"", bytes(100), BEAT.pack(*[2**64 - 1] * 4), BEAT.pack(0, 1, 0, 0)]
)
def test_a_senseless_heartbeat_leaves_the_round_trip_alone(beat):
    heartbeat = Heartbeat()
    heartbeat.smoothed_rtt_s = 0.1
    heartbeat.hear(beat, 1000, 0)
    assert heartbeat.rtt_s == 0.1 and len(heartbeat.beat(1001)) == BEAT.size
