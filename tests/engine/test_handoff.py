"""Activations and sampled tokens on their way into and out of the model runner."""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from vllm.model_executor.models.registry import ModelRegistry
from vllm.sequence import IntermediateTensors

from p2p.engine import arrays
from p2p.engine.stage import int8
from p2p.engine.stage.handoff import RingTransport
from p2p.protocol.messages import Array, ProtocolError
from p2p.shards.architectures import ADDS_RESIDUAL, PASSES_ONE

GPU = torch.device("cuda:0")


def buffers(rows, device="cpu"):
    """As odd as models make them: several dtypes, and a third dimension."""
    return {
        "hidden_states": torch.ones(rows, 4, 8, dtype=torch.bfloat16, device=device),
        "residual": torch.full((rows, 8), 2.0, device=device),
        "pp_positions": torch.full((rows, 3), 3, dtype=torch.int64, device=device),
    }


def on_the_wire(tensors):
    return {name: arrays.from_tensor(tensor) for name, tensor in tensors.items()}


def receiver(device="cpu"):
    transport = RingTransport(asynchronous=False)
    transport.inputs = IntermediateTensors({n: t.zero_() for n, t in buffers(8, device).items()})
    return transport


def test_overwriting_the_buffers_after_send_leaves_what_was_sent_unchanged():
    transport, output = RingTransport(asynchronous=False), buffers(3)
    transport.send(output, None)
    first = transport.output
    for tensor in output.values():
        tensor.fill_(7)
    transport.send(output, None)
    assert first.wait() == on_the_wire(buffers(3))


def test_activations_land_in_the_buffers_that_graphs_captured():
    transport = receiver()
    captured = dict(transport.inputs.tensors)
    transport.put(on_the_wire(buffers(3)), 3)
    for name, sent in buffers(3).items():
        assert transport.recv(None)[name] is captured[name]
        assert torch.equal(captured[name][:3], sent)
        assert not captured[name][3:].any()


@pytest.mark.parametrize(
    "residual",
    [
        arrays.from_tensor(torch.ones(2, 8)),
        arrays.from_tensor(torch.ones(3, 8, dtype=torch.int32)),
        Array("float32", (3, 8), memoryview(b"x")),
    ],
    ids=["rows", "dtype", "bytes"],
)
def test_activations_of_another_form_are_refused(residual):
    with pytest.raises(ProtocolError, match="the stage before sent"):
        receiver().put(on_the_wire(buffers(3)) | {"residual": residual}, 3)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_activations_that_are_not_finite_never_leave(bad, packs):
    transport, output = RingTransport(asynchronous=False), buffers(3)
    transport.int8 = packs
    output["hidden_states"][2, 1, 5] = bad
    transport.send(output, None)
    with pytest.raises(FloatingPointError):
        transport.output.wait()


def test_large_float16_activations_are_not_taken_for_an_overflow():
    transport = RingTransport(asynchronous=False)
    transport.send({"hidden_states": torch.full((4, 8), 6e4, dtype=torch.float16)}, None)
    assert transport.output.wait().keys() == {"hidden_states"}


def test_each_warm_up_step_starts_from_zeros_and_sends_nothing():
    transport = receiver()
    transport.warming_up = True
    transport.recv(None)["residual"].fill_(float("nan"))
    inputs = transport.recv(None).tensors
    assert not any(tensor.any() for tensor in inputs.values())
    transport.send(inputs, None)
    assert transport.output is None


def sent_by(transport, tensors, packs=False):
    transport.int8 = packs
    transport.send(tensors, None)
    return transport.output.wait()


def test_int8_packs_wide_floats_alone_and_the_next_stage_follows_suit():
    sent = sent_by(RingTransport(asynchronous=False), buffers(3), packs=True)
    assert [array.dtype for array in sent.values()] == [int8.WIRE_DTYPE, "float32", "int64"]
    assert sent["hidden_states"].data.nbytes == 3 * 34
    middle = receiver()
    middle.put(sent, 3)
    for name, tensor in buffers(3).items():
        assert torch.allclose(middle.recv(None)[name][:3], tensor, rtol=0.01)
    middle.send(buffers(3), None)
    assert middle.output.wait() == sent
    middle.put(on_the_wire(buffers(3)), 3)
    assert not middle.int8


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [
        ("hidden_states", (3, 4, 8), 3 * 32),
        ("hidden_states", (3, 4, 2**30), 3 * 34),
        ("pp_positions", (3, 3), 3 * 34),
        ("hidden_states+residual", (3, 8), 3 * 34),
    ],
    ids=["bytes", "shape", "integers", "sum"],
)
def test_int8_activations_of_another_form_are_refused(name, shape, size):
    sent = sent_by(RingTransport(asynchronous=False), buffers(3), packs=True)
    sent[name] = Array(int8.WIRE_DTYPE, shape, memoryview(bytes(size)))
    with pytest.raises(ProtocolError, match="the stage before sent"):
        receiver().put(sent, 3)


def stage_of(architecture, dtype, module="vllm.model_executor.models.any"):
    """A transport whose input buffers hold leftovers, and an output of its model."""
    hidden, residual = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    output = {"hidden_states": hidden, "residual": residual}
    inputs = IntermediateTensors({name: torch.ones(3, 64, dtype=dtype) for name in output})
    model = type(architecture, (), {"__module__": module})
    transport = RingTransport(asynchronous=False)
    transport.attach(SimpleNamespace(intermediate_tensors=inputs, get_model=model))
    return transport, output


@pytest.mark.parametrize(
    ("architecture", "dtype", "packs", "bytes_per_token"),
    [
        ("Qwen3ForCausalLM", torch.bfloat16, True, 68),
        ("Qwen3ForCausalLM", torch.float32, False, 256),
        ("Qwen3ForCausalLM", torch.bfloat16, False, 2 * 128),
        ("OtherForCausalLM", torch.bfloat16, True, 2 * 68),
        ("OtherForCausalLM", torch.float32, False, 2 * 256),
    ],
)
def test_a_listed_model_sends_one_sum_unless_that_would_make_exact_inexact(
    architecture, dtype, packs, bytes_per_token
):
    transport, output = stage_of(architecture, dtype)
    sent = sent_by(transport, output, packs)
    assert sum(array.data.nbytes for array in sent.values()) == 3 * bytes_per_token
    transport.put(sent, 3)
    got, expected = (
        sum(map(torch.Tensor.float, t.values())) for t in (transport.inputs.tensors, output)
    )
    assert torch.allclose(got, expected, rtol=0, atol=0.06 if packs else 0)


def test_a_listed_name_from_outside_vllm_sends_both_tensors():
    transport, output = stage_of("Qwen3ForCausalLM", torch.float32, module="remote_code")
    assert sent_by(transport, output).keys() == output.keys()


@pytest.mark.parametrize("architecture", sorted(ADDS_RESIDUAL))
def test_a_listed_models_layer_first_adds_the_two_tensors_and_forgets_them(architecture):
    # One with a vision tower hands the tensors straight to its text model.
    inner = {"gemma3_mm": "gemma3", "mllama4": "llama4", "kimi_k25": "deepseek_v2"}
    name = ModelRegistry.models[architecture].module_name.rpartition(".")[2]
    # Qwen3.5's layers are those of Qwen3-Next.
    name = (inner | {"qwen3_5": "qwen3_next"}).get(name, name)
    module = importlib.import_module(f"vllm.model_executor.models.{name}")
    [layer] = [
        value
        for name, value in vars(module).items()
        if name.endswith(("DecoderLayer", "TransformerBlock"))
        and value.__module__ == module.__name__
    ]
    source = inspect.getsource(layer.forward)
    before, addition, _ = source.partition(
        "else:\n            hidden_states, residual = self.input_layernorm(hidden_states, residual)"
    )
    assert addition
    body = before.partition("if residual is None:")[0].split(":\n", 1)[1]
    assert "hidden_states" not in body.replace("hidden_states.shape", "")


def test_the_models_said_to_pass_one_tensor_are_gpt2_and_those_that_transformers_runs():
    modules = {ModelRegistry.models[name].module_name.rpartition(".")[2] for name in PASSES_ONE}
    assert modules == {"transformers", "gpt2"}


class Copies(torch.overrides.TorchFunctionMode):
    """Notes each copy between devices, and whether the host would wait for it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.copy_:
            if args[0].device != args[1].device:
                self.seen.append((args[1].device.type, args[0].device.type, kwargs["non_blocking"]))
            return torch.ops.aten.copy_.default(*args, **kwargs)  # the method asks for a driver
        return function(*args, **kwargs)


@pytest.mark.parametrize("packs", [False, True])
def test_a_gpu_copies_its_output_without_waiting_and_then_records_an_event(monkeypatch, packs):
    """A fake tensor has no values, so reading one on the host would raise."""
    monkeypatch.setattr(int8, "_hadamard", int8._hadamard.__wrapped__)
    copies = Copies()
    event = SimpleNamespace(record=lambda: copies.seen.append("event"))
    monkeypatch.setattr(torch, "Event", lambda blocking: event)
    transport = RingTransport(asynchronous=True)
    transport.int8 = packs
    with FakeTensorMode(), copies:
        transport.send(buffers(3, GPU), None)
    output = transport.output
    assert copies.seen == [("cuda", "cpu", True)] * 4 + ["event"]
    assert {t.device.type for t in [*output.tensors.values(), output.checksum]} == {"cpu"}
    assert (output.tensors["hidden_states"].dtype == torch.uint8) == packs
