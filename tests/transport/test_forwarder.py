"""The emulated network counts single packets, however the kernel batches them."""

import random
import struct
from dataclasses import replace

import pytest

from p2p.cli.bench import packets
from p2p.cli.bench.forwarder import CLUMP_S, Shape, Uplink

SHAPE = Shape(hosts=2, rtt_s=0.1, bits_per_s=100e6, jitter_s=0, loss=0, seed=0)
WIRE_S = 1028 * 8 / 100e6


def batch(first, count):
    """UDP packets of 1,000 bytes, each filled with its number."""
    headers = packets.VIRTIO.pack(1, 5, 28, 1000, 20, 6) + b"\x45" + bytes(8) + b"\x11" + bytes(18)
    return headers + b"".join(struct.pack("I", first + each) * 250 for each in range(count))


def arrivals(shape, batches):
    """When each packet arrives, by number, if all are sent at time 0."""
    uplink, times = Uplink(random.Random(0)), {}
    for each in batches:
        uplink.send(each, 1, shape, 0)
    for clump in uplink.flying:
        for _, each in clump.batches:
            payload = each[packets.IP + 28 :]
            times |= dict.fromkeys(memoryview(payload).cast("I")[::250], clump.due)
    return times


@pytest.mark.parametrize("size", [1, 4, 60])
def test_each_packet_takes_its_wire_time_and_the_last_is_on_time(size):
    times = arrivals(SHAPE, [batch(first, size) for first in range(0, 120, size)])
    assert list(times) == list(range(120))
    assert all(-1e-9 < due - 0.05 - (n + 1) * WIRE_S < CLUMP_S for n, due in times.items())
    assert times[119] == pytest.approx(0.05 + 120 * WIRE_S)


@pytest.mark.parametrize("size", [1, 60])
def test_the_queue_holds_one_round_trip(size):
    times = arrivals(SHAPE, [batch(first, size) for first in range(0, 1800, size)])
    assert len(times) == pytest.approx(0.1 / WIRE_S, abs=1)


def test_loss_takes_the_same_packets_from_a_batch_as_from_single_ones():
    shape = replace(SHAPE, loss=0.1)
    batched = arrivals(shape, [batch(first, 60) for first in range(0, 600, 60)])
    assert list(batched) == list(arrivals(shape, [batch(first, 1) for first in range(600)]))
    assert 500 < len(batched) < 580
