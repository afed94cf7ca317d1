"""Only the last stage can read a step's text, and it notices a change."""

import pytest
from msgspec.structs import replace

from p2p.protocol import messages as m
from p2p.protocol.sealing import Seal, new_key

SEAL = Seal(new_key())
PLAIN = m.Step(7, [], m.RunningRequests([], [], [], []), {"a": 3}, [], [], None, None, None, {}, [])
FULL = replace(
    PLAIN,
    new=[m.NewRequest("b", [11, 12], 2, 0, 0, ([1],), b"values")],
    grammar=m.Grammar(["b"], (1, 1), b"mask"),
    drafts={"a": [13, 0]},
    anchors={"a": m.Anchor(5, 0)},
)


def test_the_last_stage_gets_what_the_first_had():
    assert SEAL.open(m.decode(b"".join(m.encode(SEAL.close(FULL))))) == FULL


def test_an_ordinary_step_carries_nothing_more():
    closed = SEAL.close(replace(PLAIN, sampled={"a": m.Sampled([9], 1)}))
    assert SEAL.open(closed) == closed == replace(PLAIN, sampled={"a": m.Sampled([0], 1)})


def test_the_size_does_not_tell_a_small_token_id_from_a_large_one():
    steps = (replace(PLAIN, drafts={"a": [token]}) for token in (1, 200, 100_000))
    assert len({len(SEAL.close(step).sealed) for step in steps}) == 1


@pytest.mark.parametrize("change", [{"number": 8}, {"sealed": b""}, {"sealed": bytes(100)}])
def test_a_change_is_noticed(change):
    with pytest.raises(m.ProtocolError, match="changed what was sealed"):
        SEAL.open(replace(SEAL.close(FULL), **change))


def test_another_key_does_not_open_it():
    with pytest.raises(m.ProtocolError):
        Seal(new_key()).open(SEAL.close(FULL))
