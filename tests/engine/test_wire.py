"""What a peer can and cannot get a stage to build, and what a stage's failures are called."""

import zlib
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec

from p2p.engine import arrays, failures, steps, values
from p2p.protocol.messages import Array, Grammar, ProtocolError


def test_a_kv_cache_description_arrives_equal():
    spec = AttentionSpec(
        16, num_kv_heads=2, head_size=64, dtype=torch.bfloat16, tokens_per_state=Fraction(1, 2)
    )
    sent = ([{"layer": spec}], AttentionSpec, None)
    assert values.unpack(values.pack(sent)) == sent


@pytest.mark.parametrize(
    "tree",
    [
        ["class", "subprocess.Popen"],
        ["record", "pathlib.Path", {}],
        ["record", "vllm.v1.kv_cache_interface.AttentionSpec", {"block_size": 1}],
        ["enum", "vllm.v1.kv_cache_interface.AttentionSpec", "__init__"],
        ["dtype", "load"],
        ["fraction", 1, 0],
        ["times", "soon"],
        msgspec.msgpack.Ext(1, b""),
    ],
)
def test_a_value_outside_the_registry_is_refused(tree):
    with pytest.raises(ProtocolError):
        values.unpack(msgspec.msgpack.encode(tree))


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (1 << 30, 1 << 30)), ("load", (2,))])
def test_an_array_is_refused_before_memory_is_taken_for_what_it_claims(dtype, shape):
    with pytest.raises(ProtocolError):
        arrays.to_tensor(Array(dtype, shape, memoryview(bytes(8))))


def test_a_grammar_mask_travels_small_and_arrives_equal():
    mask = np.zeros((4, 4748), np.int32)
    mask[:, ::100] = -7
    grammar = steps.to_step(1, SchedulerOutput.make_empty(), GrammarOutput(["a"], mask)).grammar
    assert len(grammar.deflated_mask) < mask.nbytes / 20
    assert np.array_equal(steps.to_grammar_output(grammar).grammar_bitmask, mask)


def test_a_grammar_mask_cannot_inflate_past_its_limit():
    with pytest.raises(ProtocolError):
        steps.to_grammar_output(Grammar([], (1 << 20, 1 << 20), zlib.compress(bytes(100))))


def test_a_failed_allocation_names_the_stage_and_what_to_lower():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(1 << 60, dtype=torch.uint8)
    for error in (on_cpu.value, torch.OutOfMemoryError("CUDA out of memory."), MemoryError()):
        message = str(failures.explain(2, "running a step", error))
        assert message.startswith("rank 2 ran out of memory")
        assert "--max-num-batched-tokens" in message
