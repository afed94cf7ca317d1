"""`p2p doctor` and `p2p id` as users run them, on hosts of an emulated network."""

import re

import pytest

from p2p.cli.bench.network import Network
from p2p.cli.doctor.ring import judge
from p2p.cli.doctor.survey import Entry, Machine
from p2p.transport.options import LinkOptions
from p2p.transport.peers import parse_peers
from tests.shards.weights import save_model
from tests.support.closed_site import closed_site
from tests.transport.stages import ThreadStage, free_ports, ring_options, seed_id

pytestmark = pytest.mark.system


def test_tickets_from_p2p_id_close_a_ring_whose_links_every_rank_reports(p2p):
    with Network(hosts=3, rtt_s=0.02, bits_per_s=20e6) as network:

        def on_each(*arguments, **env):
            env |= {"IROH_RELAY": "off", "IROH_PORT": 4000, "WORLD_SIZE": 3}
            ranks = [p2p(*arguments, prefix=network.prefix(r), RANK=r, **env) for r in range(3)]
            return [rank.succeeds() for rank in ranks]

        tickets = [rank.printed.strip() for rank in on_each("id", "--only", "ticket")]
        doctors = on_each("doctor", IROH_PEER_ID=",".join(tickets), PYTHONPROFILEIMPORTTIME=1)
    pattern = r"rank (\d) to rank (\d): direct, round trip (\S+) ms(?:, (\S+) Mbit/s)?"
    links, *others = [re.findall(pattern, rank.printed) for rank in doctors]
    assert others == [links, links] and "all 3 ranks are reachable" in doctors[0].printed
    assert [source + target for source, target, *_ in links] == ["01", "02", "12", "20"]
    assert all(float(rtt_ms) >= 20 for _, _, rtt_ms, _ in links)
    assert [0 < float(mbit or 0) < 25 for *_, mbit in links] == [True, False, True, True]
    assert not re.search(r"\| +(vllm|torch)$", doctors[0].log, re.MULTILINE)


def test_a_relayed_ring_is_reported_and_one_ranks_failure_fails_all(p2p, tmp_path):
    with closed_site(tmp_path) as site:
        both = {"WORLD_SIZE": 2, "P2P_RENDEZVOUS": "meet", "IROH_RELAY": site.url}
        inside = {"prefix": site.network.prefix(0), "P2P_RELAY_PROXY": site.proxy}
        outside = {"prefix": site.network.prefix(1), "P2P_RELAY_ADDRESS": site.address}
        first = p2p("doctor", "--relay-ca", site.ca, "--log-level", "debug", **both, **inside)
        second = p2p("doctor", "--model", "./gone", RANK=1, P2P_RELAY_CA=site.ca, **both, **outside)
        assert "1 of the checks failed" in first.fails() and second.fails()
    assert f"connected to {site.url} through the proxy" in first.printed
    assert re.search(r"warning +link +rank 1 to rank 0: relayed, .* Mbit/s\n +fix", first.printed)
    assert re.search("FAILED +rank 1 ", first.printed) and "FAILED   model" in second.printed
    assert "sesame" not in first.printed + first.log


def test_the_rank_that_is_missing_is_named_and_a_real_stage_is_left_alone(p2p):
    ring = ring_options(3)
    stage = ThreadStage(**ring[2])
    try:
        doctors = [
            p2p(
                *("doctor", "--join-timeout", 3 + 2 * each["rank"], "--rank", each["rank"]),
                *("--world-size", 3, "--iroh-seed", each["seed"], "--iroh-port", each["port"]),
                *("--iroh-peer-id", each["peers"], "--iroh-relay", "off"),
            )
            for each in ring[:2]
        ]
        doctors[0].fails()
        assert not stage.joining.done()
    finally:
        stage.stop()
    assert re.search(
        r"FAILED +ring .* waiting for rank 1 to reach rank 2\n +fix +Start p2p doctor on every",
        doctors[0].printed,
    )


def test_other_versions_are_reported_and_a_peers_text_stays_text():
    entries = [Entry(Machine("1", "0.35.0", 0), []), Entry(Machine("2", "\x1b[2J", 0), [])]
    vllm, own = judge(entries, 0)
    assert (vllm.level, own.level) == ("FAILED", "warning")
    assert "rank 0 has vllm 0.35.0, and rank 1 has ?[2J" in str(vllm)


def test_id_prints_the_id_that_generate_then_has(p2p, tmp_path):
    printed = p2p("id", RANK=1, IROH_RELAY="https://relay.test/?token=sesame").succeeds().printed
    shown = dict(line.split() for line in printed.splitlines())
    (peer,) = parse_peers(shown["ticket"], LinkOptions(0, 2)).values()
    assert (peer.id, peer.addresses, peer.relay) == (shown["id"], (), "https://relay.test/")
    other = f"{seed_id(0)}@127.0.0.1:{free_ports(1)[0]}"
    env = {"RANK": 1, "WORLD_SIZE": 2, "IROH_RELAY": "off", "IROH_PEER_ID": other}
    model = save_model(tmp_path / "model")
    stage = p2p("generate", "--model", model, **env)
    stage.wait_for(f"rank 1 has the id {shown['id']}")


def test_id_says_when_an_id_or_a_ticket_would_not_last(p2p):
    fresh = p2p("id", P2P_RENDEZVOUS="meet")
    portless = p2p("id", "--iroh-seed", 1, IROH_RELAY="off")
    assert "fresh id on each start" in fresh.fails()
    assert seed_id(1) in portless.succeeds().printed and "Set IROH_PORT" in portless.log
