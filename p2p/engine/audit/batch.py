"""Takes a batch of requests through the stages, a slice of layers at a time."""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np
import torch

from p2p.engine import arrays, values
from p2p.engine.audit import errors, layers
from p2p.engine.audit.layers import State
from p2p.engine.failures import explained
from p2p.engine.stage import int8
from p2p.engine.stage.handoff import HIDDEN, RESIDUAL, SUM
from p2p.errors import P2PError
from p2p.node.pipe import Pipe
from p2p.node.process import Child
from p2p.protocol import messages
from p2p.protocol.audit_messages import Batch, Borrow, Case, Form, Verdict
from p2p.protocol.messages import Array, Setup
from p2p.settings import Settings

_MAX_OWN_ERROR = 0.3  # an error of the leader's own layers, beside which no cheat would show


@dataclass
class _Audit:
    case: Case
    verdict: Verdict = field(default_factory=lambda: Verdict([]))
    reference: State = field(default_factory=dict)
    twin: State = field(default_factory=dict)
    widened: float = 1.0  # by how much more than their twin the leader's own layers err


def judge(node: Pipe, settings: Settings, batch: Batch) -> list[Verdict]:
    torch.set_num_threads(1)  # A process with threads cannot be forked.
    setup = msgspec.convert(values.unpack(messages.decode(batch.setup).args), Setup)
    dtype, audits = str(setup.options["dtype"]), [_Audit(case) for case in batch.cases]
    for stage, slices in enumerate(batch.slices):
        if not (left := [audit for audit in audits if not audit.verdict.fault]):
            break
        references, twins = [audit.reference for audit in left], [audit.twin for audit in left]
        for start, stop in slices:
            node.send(messages.encode(Borrow(start, stop)))
            run = partial(layers.run, settings, messages.decode(node.receive()[0]), setup)
            cases = [audit.case for audit in left]
            references = _in_a_fork(partial(run, "float32", cases, references))
            twins = (
                references if dtype == "float32" else _in_a_fork(partial(run, dtype, cases, twins))
            )
        for audit, reference, twin in zip(left, references, twins, strict=True):
            _compare(audit, batch, stage, reference, twin)
    return [audit.verdict for audit in audits]


def _compare(audit: _Audit, batch: Batch, stage: int, reference: State, twin: State) -> None:
    """Then what the next stage was really sent takes the place of what was computed."""
    case, rows = audit.case, slice(audit.case.start, None)
    twin = _like(reference, twin) or twin
    # A stage passes on the kind of activations that it was sent.
    if any(form.dtype == int8.WIRE_DTYPE for form, _ in case.links[max(stage - 1, 0)]):
        twin = {name: _through_int8(tensor) for name, tensor in twin.items()}
    recorded = {name: tensor[rows] for name, tensor in reference.items()}
    if (sent := _like(recorded, _unpacked(case.links[stage], case))) is None:
        finding = errors.Finding(np.inf, "its activations are not of the model's form")
    else:
        added = _distance(reference, audit.reference)[rows].clip(min=1e-30)
        own, twins = _distance(recorded, sent) / added, _distance(reference, twin)[rows] / added
        floor = max(batch.floors[stage], audit.widened * errors.usual(twins, 0))
        prompt_rows = max(case.prompt_len - case.start, 0)
        finding = errors.judge(own, twins, floor, prompt_rows, batch.has_experts)
    if batch.is_own[stage]:
        if sent is None or np.median(own) > max(_MAX_OWN_ERROR, 2 * batch.floors[stage]):
            raise P2PError("the auditor cannot reproduce the leader's own layers.")
        audit.widened *= max(finding.error, 1)
    else:
        audit.verdict.fault = finding.fault
    audit.verdict.errors.append(finding.error)
    if sent is not None:
        audit.reference, audit.twin = (
            {name: torch.cat([state[name][: case.start], sent[name]]) for name in sent}
            for state in (reference, twin)
        )


def _unpacked(link: list[tuple[Form, bytes]], case: Case) -> State:
    state, rows = {}, len(case.tokens) - case.start
    for form, data in link:
        shape = rows, *form.row_shape
        if form.dtype == int8.WIRE_DTYPE:
            state[form.name] = torch.empty(shape)
            packed = Array("uint8", int8.packed_shape(state[form.name]), memoryview(data))
            int8.unpack(arrays.to_tensor(packed), state[form.name])
        else:
            state[form.name] = arrays.to_tensor(Array(form.dtype, shape, memoryview(data)))
    return state


def _like(reference: State, state: State) -> State | None:
    """In float32, with the reference's tensors. Any others are for a draft head alone."""
    state = {k: v.float() if v.is_floating_point() else v for k, v in state.items()}
    if SUM in reference and {HIDDEN, RESIDUAL} <= state.keys():
        state[SUM] = state[HIDDEN] + state[RESIDUAL]
    if any(name not in state or state[name].shape != t.shape for name, t in reference.items()):
        return None
    return {name: state[name] for name in reference}


def _through_int8(tensor: torch.Tensor) -> torch.Tensor:
    if int8.is_worth_packing(tensor):
        packed, tensor = int8.pack(tensor), torch.empty_like(tensor)
        int8.unpack(packed, tensor)
    return tensor


def _distance(state: State, other: State) -> np.ndarray:
    """For each token. The first stage begins with nothing."""
    squares = [
        (tensor - other.get(name, 0)).flatten(1).double().square().sum(1)
        for name, tensor in state.items()
        if tensor.is_floating_point()
    ]
    return torch.stack(squares).sum(0).sqrt().numpy()


def _in_a_fork(work: Callable[[], list[State]]) -> list[State]:
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def main() -> None:
        try:
            with explained(0, "computing layers"):
                said: list[dict[str, Array]] | str = [
                    {name: arrays.from_tensor(tensor) for name, tensor in state.items()}
                    for state in work()
                ]
        except P2PError as error:
            said = str(error)
        theirs.send_bytes(msgspec.msgpack.encode(said))

    # It stays in this session, whose share of the CPU is the least.
    with ours, Child.fork("the auditor", main, [theirs.fileno()], terminal=True) as child:
        theirs.close()
        try:
            said = msgspec.msgpack.decode(ours.recv_bytes(), type=list[dict[str, Array]] | str)
        except EOFError:
            said = child.stop(grace_s=1)
    if isinstance(said, str):
        raise P2PError(said)
    return [{name: arrays.to_tensor(array) for name, array in state.items()} for state in said]
