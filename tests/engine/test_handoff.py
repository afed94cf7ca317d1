"""Activations and sampled tokens on their way into and out of the model runner."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from vllm.sequence import IntermediateTensors

from p2p.engine import arrays
from p2p.engine.handoff import RingTransport
from p2p.ring.messages import Array, ProtocolError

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


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_activations_that_are_not_finite_never_leave(bad):
    transport, output = RingTransport(asynchronous=False), buffers(3)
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


class Copies(torch.overrides.TorchFunctionMode):
    """Notes each copy between devices, and whether the host would wait for it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.copy_:
            self.seen.append((args[1].device.type, args[0].device.type, kwargs["non_blocking"]))
            return torch.ops.aten.copy_.default(*args, **kwargs)  # the method asks for a driver
        return function(*args, **kwargs)


def test_a_gpu_copies_its_output_without_waiting_and_then_records_an_event(monkeypatch):
    copies = Copies()
    event = SimpleNamespace(record=lambda: copies.seen.append("event"))
    monkeypatch.setattr(torch, "Event", lambda blocking: event)
    transport = RingTransport(asynchronous=True)
    with FakeTensorMode(), copies:
        transport.send(buffers(3, GPU), None)
    output = transport.output
    assert copies.seen == [("cuda", "cpu", True)] * 4 + ["event"]
    assert {t.device.type for t in [*output.tensors.values(), output.checksum]} == {"cpu"}
