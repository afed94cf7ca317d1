"""What passes between two layers, in one form however it travelled."""

import numpy as np
import torch

from p2p.engine import arrays
from p2p.engine.stage import int8
from p2p.engine.stage.handoff import HIDDEN, RESIDUAL, SUM
from p2p.protocol.audit_messages import Form
from p2p.protocol.messages import Array

State = dict[str, torch.Tensor]  # each has a row for each token


def part(state: State, rows: slice) -> State:
    return {name: tensor[rows] for name, tensor in state.items()}


def joined(*states: State) -> State:
    return {name: torch.cat([state[name] for state in states]) for name in states[0]}


def cast(state: State, dtype: torch.dtype) -> State:
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in state.items()}


def unpacked(link: list[tuple[Form, bytes]], rows: int) -> State:
    state = {}
    for form, data in link:
        shape = rows, *form.row_shape
        if form.dtype == int8.WIRE_DTYPE:
            state[form.name] = torch.empty(shape)
            packed = Array("uint8", int8.packed_shape(state[form.name]), memoryview(data))
            int8.unpack(arrays.to_tensor(packed), state[form.name])
        else:
            state[form.name] = arrays.to_tensor(Array(form.dtype, shape, memoryview(data)))
    return state


def like(reference: State, state: State) -> State | None:
    """In float32, with the reference's tensors. Any others are for a draft head alone."""
    state = cast(state, torch.float32)
    if SUM in reference and {HIDDEN, RESIDUAL} <= state.keys():
        state[SUM] = state[HIDDEN] + state[RESIDUAL]
    if any(name not in state or state[name].shape != t.shape for name, t in reference.items()):
        return None
    return {name: state[name] for name in reference}


def through_int8(state: State) -> State:
    rounded = dict(state)
    for name, tensor in state.items():
        if int8.is_worth_packing(tensor):
            rounded[name] = torch.empty_like(tensor)
            int8.unpack(int8.pack(tensor), rounded[name])
    return rounded


def distance(state: State, other: State) -> np.ndarray:
    """For each token. The first stage begins with nothing."""
    squares = [
        (tensor - other.get(name, 0)).flatten(1).double().square().sum(1)
        for name, tensor in state.items()
        if tensor.is_floating_point()
    ]
    return torch.stack(squares).sum(0).sqrt().numpy()
