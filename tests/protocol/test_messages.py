import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.protocol.messages import (
    Abort,
    Array,
    Call,
    Plan,
    ProtocolError,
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
    assert decode(memoryview(frame(STEP))) == STEP


@pytest.mark.parametrize("bad", [Call("save_sharded_state", b""), Plan(-1, ()), Abort(3)])
def test_a_call_off_the_list_or_a_value_out_of_range_is_refused(bad):
    with pytest.raises(ProtocolError, match="a bad message"):
        decode(frame(bad))


def test_a_pickle_is_only_a_bad_message():
    with pytest.raises(ProtocolError, match="bad message"):
        decode(frame(STEP)[:13] + pickle.dumps(print))


def test_every_truncation_is_refused():
    whole = frame(STEP)
    for length in range(len(whole)):
        with pytest.raises(ProtocolError):
            decode(whole[:length])


@given(st.integers(0, len(frame(STEP)) - 1), st.binary(min_size=1, max_size=6))
def test_a_garbled_frame_is_refused_or_is_still_a_well_formed_message(position, noise):
    garbled = bytearray(frame(STEP))
    garbled[position : position + len(noise)] = noise
    try:
        message = decode(garbled)
    except ProtocolError as error:
        assert "message" in str(error)
    else:
        assert decode(frame(message)) == message
