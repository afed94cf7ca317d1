import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.protocol.messages import (
    Abort,
    Array,
    Call,
    Finish,
    Plan,
    ProtocolError,
    Reply,
    Result,
    RunningRequests,
    StageTime,
    Step,
    decode,
    encode,
)

STEP = Step(
    number=3,
    new=[],
    running=RunningRequests(["a"], [([4], [5])], [16], [1]),
    num_tokens={"a": 1},
    finished=["b"],
    preempted=[],
    blocks_to_zero=None,
    block_copies=[(1, 2)],
    grammar=None,
    activations={"hidden_states": Array("float32", (1, 2), memoryview(bytes(range(8))))},
    times=[StageTime(0.1, 0.2)],
)


def frame(message):
    return b"".join(encode(message))


def test_a_step_arrives_as_it_was_sent():
    assert decode(memoryview(frame(STEP)), 0, 1, 2) == STEP


@pytest.mark.parametrize(
    ("message", "sender", "receiver"),
    [
        (STEP, 2, 1),
        (STEP, 0, 2),
        (Result(1, [], [], None, {}, {}, []), 1, 0),
        (Call("load", b""), 1, 2),
        (Plan((1, 2, 3)), 2, 0),
        (Reply(b""), 1, 2),
        (Finish(), 1, 0),
    ],
)
def test_a_message_from_a_rank_that_has_no_business_sending_it_is_refused(
    message, sender, receiver
):
    with pytest.raises(ProtocolError, match=f"rank {sender} may not send"):
        decode(frame(message), sender, receiver, 3)


@pytest.mark.parametrize("bad", [Call("save_sharded_state", b""), Plan((-1,)), Abort(3)])
def test_a_call_off_the_list_or_a_value_out_of_range_is_refused(bad):
    with pytest.raises(ProtocolError, match="rank 0 sent rank 1 a bad message"):
        decode(frame(bad), 0, 1, 2)


def test_a_pickle_is_only_a_bad_message():
    with pytest.raises(ProtocolError, match="bad message"):
        decode(frame(STEP)[:2] + pickle.dumps(print), 0, 1, 2)


def test_every_truncation_is_refused():
    whole = frame(STEP)
    for length in range(len(whole)):
        with pytest.raises(ProtocolError):
            decode(whole[:length], 0, 1, 2)


@given(st.integers(0, len(frame(STEP)) - 1), st.binary(min_size=1, max_size=6))
def test_a_garbled_frame_is_refused_or_is_still_a_well_formed_message(position, noise):
    garbled = bytearray(frame(STEP))
    garbled[position : position + len(noise)] = noise
    try:
        message = decode(garbled, 0, 1, 2)
    except ProtocolError as error:
        assert "rank 0" in str(error)
    else:
        assert decode(frame(message), 0, 1, 2) == message
