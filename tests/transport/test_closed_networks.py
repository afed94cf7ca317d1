"""Each way out of a closed network, between hosts that cannot send UDP."""

import psutil
import pytest

from p2p.transport.peers import Peer
from tests.support.closed_site import GATEWAY, closed_site
from tests.support.relay import running_relay
from tests.transport.stages import eventually, seed_id

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with closed_site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def link(site, spawn):
    """Starts a stage on each host, and checks that a large frame goes there and back."""

    def link(inside, outside, variables=(), **both):
        stages = []
        for rank, own in enumerate((inside, outside)):
            fields = {"rank": rank, "world_size": 2, **both, **own}
            if "rendezvous" not in fields:
                fields = {"seed": rank, "peers": seed_id(1 - rank)} | fields
            prefix = [*site.network.prefix(rank), "env", *(variables if rank == 0 else ())]
            stages.append(spawn(prefix=prefix, **fields))
        for stage in stages:
            stage.expect("joined")
        assert stages[0].ask("echo", 1, 1_000_000)["same"]
        assert not stages[0].ask("status", 1)["direct"]
        return stages

    return link


def bridge_of(stage):
    (bridge,) = psutil.Process(stage.process.pid).children()
    return bridge


def test_a_relay_carries_the_link_when_udp_is_blocked(site, link):
    with running_relay(site.network.address(GATEWAY), site.network.prefix(GATEWAY)) as url:
        first, _ = link({}, {}, relay=url)
        assert not psutil.Process(first.process.pid).children()


def test_a_proxy_with_a_password_leads_to_a_relay_with_a_private_ca(site, link, tmp_path):
    usual = [f"{name}={site.proxy}" for name in ("https_proxy", "http_proxy", "ALL_PROXY")]
    both = {"relay": f"{site.url}/?token=sesame", "relay_ca": site.ca, "rendezvous": tmp_path / "m"}
    first, _ = link({}, {"relay_address": site.address}, usual, **both)
    bridge_of(first).kill()
    assert first.ask("echo", 1, 1000)["same"]
    assert "bridge to the relay ended" in first.log.read_text()
    bridge = bridge_of(first)
    record = (tmp_path / "m/rank-0.json").read_text()
    assert "127.0.0.1" not in record
    assert "sesame" not in record + first.log.read_text() + " ".join(bridge.cmdline())
    first.process.kill()
    eventually(lambda: not bridge.is_running() or bridge.status() == psutil.STATUS_ZOMBIE)


def test_a_forwarded_port_serves_though_each_stage_has_another_url_for_the_relay(site, link):
    near = f"http://{site.forward(site.plain_url)}"
    link(
        {"relay": near, "peers": Peer(seed_id(1), (), site.plain_url).ticket},
        {"relay": site.plain_url, "peers": Peer(seed_id(0), (), near).ticket},
        variables=[f"http_proxy={site.proxy}"],
    )


def test_a_forwarded_port_to_a_tls_relay_outlives_a_held_gil(site, link):
    inside = {"relay_address": site.forward(site.address)}
    outside = {"relay_address": site.address, "silence_timeout_s": 1.5}
    first, second = link(inside, outside, relay=site.url, relay_ca=site.ca)
    first.tell("hold_gil", 2.2)
    first.expect("holding")
    first.expect("released")
    assert first.ask("echo", 1, 1000)["same"]
    assert second.events.empty()
    assert first.finish() == 0
    assert second.expect("lost")["reason"] == "closed its link cleanly"
