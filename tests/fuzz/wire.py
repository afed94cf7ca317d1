"""Feeds bytes to each decoder that a peer reaches. Anything but a refusal is a finding.

uv run --with atheris python -m tests.fuzz.wire -max_total_time=600
"""

import sys
import tempfile
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path

if __name__ == "__main__":
    import atheris

    from p2p.engine import environment

    environment.prepare(0, (1,), None)

with atheris.instrument_imports(include=["p2p"]) if __name__ == "__main__" else nullcontext():
    from p2p.engine import arrays, steps, values
    from p2p.protocol import messages as m
    from p2p.protocol import pool_messages as pool
    from p2p.transport import frames, greeting, heartbeat, receiver
    from p2p.transport.peers import Peer

import msgspec
import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec


def message(data):
    with suppress(m.ProtocolError):
        decoded = m.decode(data)
        m.decode(b"".join(m.encode(decoded)))
        unpack(decoded)
        return True
    return False


def unpack(decoded):
    match decoded:
        case m.Step():
            steps.to_scheduler_output(decoded)
            if decoded.grammar:
                steps.to_grammar_output(decoded.grammar)
            for array in decoded.activations.values():
                arrays.to_tensor(array)
        case m.Result():
            steps.to_runner_output(decoded)
        case m.Call(_, packed) | m.Reply(packed):
            values.unpack(packed)


class Inlet:
    def __init__(self, data):
        self._left = memoryview(data)

    def read_into(self, room):
        size = min(len(room), len(self._left), 7)
        room[:size], self._left = self._left[:size], self._left[size:]
        yield from ()
        return size


def stream(data):
    with suppress(frames.BadFrame):
        for _ in islice(receiver.Receiver(lambda _: None, lambda *_: None).read(Inlet(data)), 99):
            pass  # It waits for good if the next frame never comes.
        return True
    return False


def greet(data):
    with suppress(greeting.BadGreeting):
        theirs = greeting.decode_greeting(data)
        greeting.disagreement(greeting.Greeting(greeting.VERSION, 0, 2), theirs, 1)
        for peer in theirs.roster:
            assert str(peer).isprintable()
        return True
    return False


def beat(data):
    link = heartbeat.Heartbeat()
    link.hear(data, 1000.0, 0)
    link.beat(1001.0)
    assert 0 <= link.rtt_s <= heartbeat.MAX_RTT_S
    return len(data) == heartbeat.BEAT.size


DECODERS = (message, stream, greet, beat)


def feed(data):
    """The first byte picks the decoder. Returns whether that took the rest."""
    return bool(data) and DECODERS[data[0] % len(DECODERS)](data[1:])


def examples():
    """Well-formed input of every kind, to garble."""
    array = arrays.from_tensor(torch.ones(1, 2))
    mask = GrammarOutput(["a"], np.ones((1, 4), np.int32))
    step = steps.to_step(1, SchedulerOutput.make_empty(), mask)
    sampling = steps.sampling_encoder.encode(SamplingParams(seed=1, stop=["."]))
    step.new = [m.NewRequest("a", [1, 2], 2, 0, 0, ([1],), sampling)]
    step.running = m.RunningRequests(["b"], [None], [16], [1])
    step.sampled = {"b": m.Sampled([7], 0)}
    step.num_tokens, step.activations = {"a": 2, "b": 1}, {"hidden_states": array}
    logprobs = m.Logprobs(array, array, array, [0, 1])
    times = [m.StageTime(0.1, 0.2)]
    spec = AttentionSpec(16, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
    hold = pool.Hold(0, 0, 1, 1)
    sent = [
        step,
        m.Result(1, ["a"], [[3]], logprobs, {"a": logprobs}, {"a": array}, times, [[4]]),
        m.Hello([m.Offer("1", "whole", None, None, 2, None, None, "a", "b", None, {}, {}, False)]),
        m.Plan(7, (m.Stage("a", 1), m.Stage("b", 2))),
        m.Call("configure", values.pack(({"dtype": "float32"}, 2, {}))),
        m.Call("initialize_from_config", values.pack(([{"layer": spec}], AttentionSpec))),
        m.Reply(values.pack([1, "a", None, torch.float32])),
        m.Report("host", "device", 1, 2, 3),
        m.Abort("rank 1 failed", "left", 1),
        m.Ready(7),
        m.Drafted(m.Suggestion("a", 5, [1, 2], {3: 0.5})),
        pool.Presence(
            "a", machines=(pool.Machine("cpu", True, 1, 1, 1, 1, 1, 1),), running=(hold,)
        ),
        pool.Catalog("a", "b", 2, [pool.Part("c.json", 1, None, (1,))], None, {}, None, "exact"),
        pool.Orders(1, (hold,), (hold,), (b"",), (0,), ("a",), "is a spare"),
        m.Finish(),
    ]
    end = frames.Piece(1, 0, pieces=0).pack()
    roster = [Peer("ab" * 32, ("10.0.0.1:4000",), "https://relay.example.org")]
    return [
        *(b"\0" + b"".join(m.encode(each)) for each in sent),
        b"\1" + b"".join([*frames.cut(0, [memoryview(b"abc")], 3, 1)[0], end]),
        b"\2" + msgspec.json.encode(greeting.Greeting(greeting.VERSION, 1, 2, roster, fault="a")),
        b"\3" + heartbeat.Heartbeat().beat(1.0),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, example in enumerate(examples()):
            Path(corpus, str(number)).write_bytes(example)
        atheris.Setup([*sys.argv, "-rss_limit_mb=6000", corpus], feed)
        atheris.Fuzz()
