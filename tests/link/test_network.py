"""The emulated network itself, measured with plain UDP."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from p2p.bench.network import Network
from p2p.errors import P2PError
from tests.link.stages import eventually

SINK = """
import socket, time
sink = socket.socket(type=socket.SOCK_DGRAM)
sink.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
sink.bind(("", 9))
print(flush=True)
sink.settimeout(20)
try:
    while True:
        sent, number = sink.recv(2000).split()
        print(int(number), time.monotonic() - float(sent), flush=True)
        sink.settimeout(0.5)
except TimeoutError:
    pass
"""
SOURCE = """
import socket, sys, time
source, started = socket.socket(type=socket.SOCK_DGRAM), time.monotonic()
for number in range(60):
    source.sendto(f"{started} {number}".ljust(972).encode(), (sys.argv[1], 9))
"""


def arrivals(network):
    """Send 60 packets of 1,000 bytes at once. Returns the delay of each that came, by number."""
    command = [*network.prefix(1), sys.executable, "-c", SINK]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as sink:
        sink.stdout.readline()
        subprocess.run([*network.prefix(0), sys.executable, "-c", SOURCE, network.address(1)])
        return {int(number): float(delay) for number, delay in map(bytes.split, sink.stdout)}


def test_packets_are_delayed_and_paced_and_stay_in_order():
    with Network(rtt_s=0.2, bits_per_s=4e6, jitter_s=0.01) as network:
        delays = arrivals(network)
    assert list(delays) == list(range(60))
    assert all(delay >= 0.1 + number * 0.002 for number, delay in delays.items())


def test_a_share_of_packets_is_lost():
    with Network(loss=0.5) as network:
        assert 15 < len(arrivals(network)) < 45


def test_a_host_has_two_devices_and_no_route_out():
    with Network() as network:
        devices = subprocess.check_output([*network.prefix(0), "cat", "/proc/net/dev"], text=True)
        routes = subprocess.check_output([*network.prefix(0), "cat", "/proc/net/route"], text=True)
    assert {"lo:", "wan:"} <= set(devices.split())
    assert [line.split()[:3] for line in routes.splitlines()[1:]] == [["wan", "00004D0A", "0" * 8]]


def test_nothing_is_left_when_the_owner_is_killed():
    script = """
import subprocess, sys
from p2p.bench.network import Network
with Network() as network:
    command = [*network.prefix(0), "sh", "-c", "echo; exec sleep 60"]
    tenant = subprocess.Popen(command, stdout=subprocess.PIPE)
    tenant.stdout.readline()
    print(tenant.pid, network._forwarder.pid, flush=True)
    tenant.wait()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        namespaces = [Path(f"/proc/{int(pid)}/ns/net") for pid in owner.stdout.readline().split()]
        assert len(namespaces) == 2 and all(map(os.path.exists, namespaces))
        owner.kill()
    eventually(lambda: not any(map(os.path.exists, namespaces)))


def test_a_missing_program_says_what_to_install(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(P2PError, match="apt install util-linux"), Network():
        pass
