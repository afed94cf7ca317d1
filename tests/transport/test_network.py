"""The emulated network itself, measured with plain UDP."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.link import bulk_against_tcp
from p2p.cli.bench.network import Network
from p2p.errors import P2PError
from tests.transport.stages import eventually

pytestmark = pytest.mark.system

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
TCP_SINK = """
import socket, sys
server = socket.create_server(("", 9))
print(flush=True)
sys.stdout.buffer.write(server.accept()[0].makefile("rb").read())
"""
TCP_SOURCE = """
import socket, sys
socket.create_connection((sys.argv[1], 9)).sendall(sys.stdin.buffer.read())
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


def test_a_running_network_takes_a_new_shape_and_keeps_it_past_a_bad_one():
    with Network(loss=1, bits_per_s=1e9) as network:
        network.reshape(loss=0, rtt_s=0.4)
        with pytest.raises(P2PError, match="a loss of 0 to 1"):
            network.reshape(loss=2)
        delays = arrivals(network)
    assert len(delays) == 60 and min(delays.values()) >= 0.2


def test_tcp_arrives_whole_though_its_batches_are_cut_up_and_partly_lost():
    with Network(rtt_s=0.002, bits_per_s=100e6, loss=0.02) as network:
        command = [*network.prefix(1), sys.executable, "-c", TCP_SINK]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as sink:
            sink.stdout.readline()
            source = [*network.prefix(0), sys.executable, "-c", TCP_SOURCE, network.address(1)]
            data = random.Random(0).randbytes(1_000_000)
            subprocess.run(source, input=data, check=True)
            assert sink.stdout.read() == data


def test_the_bulk_benchmark_finds_the_link_and_tcp_both_within_the_bandwidth(monkeypatch):
    monkeypatch.setattr("benchmarks.link.SETTLE_S", 0)
    monkeypatch.setattr("benchmarks.link.BULK_S", 0.3)
    rates = bulk_against_tcp(0.005, 20e6, rounds=1)
    assert len(rates.link) == len(rates.tcp) == 1
    assert all(0 < rate < 20e6 / 8 for rate in rates.link + rates.tcp)


def test_a_host_has_two_devices_and_no_route_out():
    with Network() as network:
        devices = subprocess.check_output([*network.prefix(0), "cat", "/proc/net/dev"], text=True)
        routes = subprocess.check_output([*network.prefix(0), "cat", "/proc/net/route"], text=True)
    assert {"lo:", "wan:"} <= set(devices.split())
    assert [line.split()[:3] for line in routes.splitlines()[1:]] == [["wan", "00004D0A", "0" * 8]]


def test_nothing_is_left_when_the_owner_is_killed():
    script = """
import subprocess, sys
from p2p.cli.bench.network import Network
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
