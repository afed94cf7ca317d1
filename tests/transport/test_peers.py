import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.peers import Peer, check_own_id, given_peers, parse_peers
from tests.transport.stages import seed_id

A, B, C = map(seed_id, range(3))
FAR = Peer(B, ("10.0.0.7:4000", "[fd00::7]:4000"), "https://relay.example.org/")
OPTIONS = LinkOptions(0, 3)


@pytest.mark.parametrize(
    ("typed", "peer"),
    [
        (B, Peer(B)),
        (B.upper(), Peer(B)),
        (f' "{B}"\r\n', Peer(B)),
        (f"\u201c{B}\u201d,", Peer(B)),
        (f"{B}@10.0.0.7:4000", Peer(B, ("10.0.0.7:4000",))),
        (f"{B} @ node-7.cluster:4000", Peer(B, ("node-7.cluster:4000",))),
        (f"'{B}@[fd00::7]:4000'", Peer(B, ("[fd00::7]:4000",))),
        (FAR.ticket, FAR),
        (f"{FAR.ticket[:80]}\n{FAR.ticket[80:]}", FAR),
    ],
)
def test_each_way_to_name_the_next_stage_is_read(typed, peer):
    assert parse_peers(typed, OPTIONS) == {1: peer}


def test_a_list_names_all_ranks_in_order_and_may_mix_forms():
    peers = parse_peers(f'"{A}", {FAR.ticket} ,{C}@node2:9', OPTIONS)
    assert peers == {0: Peer(A), 1: FAR, 2: Peer(C, ("node2:9",))}


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        (B[:-1], "63 characters"),
        ("ff87a0b0\u2026b337", "not a stage's id"),
        (FAR.ticket[:-9], "whole ticket"),
        ("10.0.0.7:4000", "ID@HOST:PORT"),
        (f"{B}@node7", "not HOST:PORT"),
        (f"{B}@node7:0", "not HOST:PORT"),
        (f"{B}@node7:70000", "not HOST:PORT"),
        (f"{B}@10.0.0.777:4000", "not HOST:PORT"),
        (f"{B}@fd00::7:4000", r"\[fd00::7\]:4000"),
        (f"{A},{B}", "lists 2 stages, but WORLD_SIZE is 3"),
        (f"{A},{B},{B}", "one id twice"),
    ],
)
def test_a_mistyped_peer_is_explained(typed, complaint):
    with pytest.raises(LinkError, match=f"^IROH_PEER_ID: .*{complaint}"):
        given_peers(LinkOptions(0, 3, typed))


@given(st.sampled_from(["", B, f"{B}@", "endpoint"]), st.text())
def test_no_text_gives_any_error_but_ours(start, rest):
    with suppress(LinkError):
        assert parse_peers(start + rest, OPTIONS).keys() == {1}


def test_a_bare_id_is_refused_when_nothing_could_look_it_up():
    with pytest.raises(LinkError, match="IROH_RELAY=off"):
        parse_peers(B, LinkOptions(0, 2, relay="OFF"))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, []),
        ({"peers": A}, ["IROH_PEER_ID"]),
        ({"peers": A, "seed": 0}, ["IROH_PEER_ID", "IROH_SEED"]),
        ({"key_file": Path("key")}, ["P2P_KEY_FILE"]),
    ],
)
def test_a_stages_own_ticket_is_named_as_that_with_only_the_variables_that_are_set(fields, named):
    options = LinkOptions(0, 3, **fields)
    with pytest.raises(LinkError, match="own ticket or id for rank 1, but this is rank 0") as error:
        check_own_id(parse_peers(Peer(A).ticket, options), A, options)
    assert re.findall(r"\w+_\w+", str(error.value)) == named


def test_a_stage_that_is_not_on_its_own_list_is_told_to_bring_the_key():
    with pytest.raises(LinkError, match=f"lists {A} as rank 0, but .* {seed_id(9)}.*P2P_KEY_FILE"):
        check_own_id(parse_peers(f"{A},{B},{C}", OPTIONS), seed_id(9), OPTIONS)


@pytest.mark.parametrize(
    ("fields", "variable"),
    [
        ({"rank": 2}, "RANK"),
        ({"world_size": 0}, "WORLD_SIZE"),
        ({"seed": -1}, "IROH_SEED"),
        ({"port": 65536}, "IROH_PORT"),
        ({"relay": "relay.example.org"}, "IROH_RELAY"),
        ({"relay": "https://[oops"}, "IROH_RELAY"),
        ({"peers": B, "rendezvous": Path("meet")}, "P2P_RENDEZVOUS"),
    ],
)
def test_a_bad_setting_is_named(fields, variable):
    with pytest.raises(LinkError, match=variable):
        LinkOptions(**{"rank": 0, "world_size": 2} | fields)


@pytest.mark.parametrize("size", range(1, 8))
def test_exactly_one_end_opens_each_link(size):
    ranks = [LinkOptions(rank, size) for rank in range(size)]
    dialled = [sorted((one.rank, other)) for one in ranks for other in one.dialled_ranks]
    linked = [[one.rank, other] for one in ranks for other in one.linked_ranks if one.rank < other]
    assert sorted(dialled) == sorted(linked)
