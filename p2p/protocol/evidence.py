"""Signatures on a pool's steps, so that no member can put words in its neighbour's mouth. No I/O.

The leader signs each step's schedule, and keeps the rows that it sends and gets. A member signs the
digests of those that it passes to another, which keeps them with that signature.
"""

import hmac

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec.structs import replace

from p2p.protocol.audit_messages import Excerpt, Form, Receipt, Run
from p2p.protocol.messages import Plan, ProtocolError, Step

MAX_KEPT_BYTES = 2 * 2**30  # of each stage's rows. Their keeper has up to twice as much
_MAX_KEPT_TOKENS = 2**19
_MIN_STEP_TOKENS = 16  # which bounds the number of steps that are kept
_DIGEST_BYTES = 16


def kept_tokens(row_bytes: float) -> int:
    """How many of the latest tokens a keeper must be able to hand over."""
    return min(int(MAX_KEPT_BYTES / row_bytes), _MAX_KEPT_TOKENS)


def weight(step: Step) -> int:
    """Towards those."""
    return max(sum(step.num_tokens.values()), _MIN_STEP_TOKENS)


def keeper(plan: Plan, stage: int) -> str:
    """The node that keeps what this stage is sent."""
    leader = plan.stages[0].node
    return leader if plan.stages[stage - 1].node == leader else plan.stages[stage].node


def keepers(plan: Plan) -> list[str]:
    return [keeper(plan, stage) for stage in range(1, len(plan.stages))]


class Notary:
    """Both its methods take a step on its way to `stage`, and must see every such step.

    What comes from the leader needs no check.
    """

    def __init__(self, secret: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(secret)
        self._latest: dict[int, tuple[int, int]] = {}  # by stage: an epoch, and a step's number

    def sign(self, plan: Plan, stage: int, step: Step) -> Receipt:
        if stage == 1:
            step.vouched = self._key.sign(self._schedule(plan, stage, step))
        receipt = _receipt(plan, stage, step)
        if keeper(plan, stage) != plan.stages[0].node:
            step.signed = self._key.sign(_rows(plan, stage, step.number, receipt))
            receipt.signature = step.signed
        return receipt

    def check(self, plan: Plan, stage: int, step: Step) -> Receipt:
        leader, schedule = plan.stages[0].node, self._schedule(plan, stage, step)
        is_own = plan.stages[stage].node == leader
        if not (  # To sign again takes a third of the time.
            hmac.compare_digest(self._key.sign(schedule), step.vouched)
            if is_own
            else _is_signed(leader, step.vouched, schedule)
        ):
            raise ProtocolError("a step that is not the one that the leader scheduled next.")
        receipt = _receipt(plan, stage, step)
        if not (is_own or _stands(plan, stage, step.number, receipt)):
            raise ProtocolError("activations that it had not signed.")
        return receipt

    def _schedule(self, plan: Plan, stage: int, step: Step) -> bytes:
        """With the step before it, so that none can be left out or repeated."""
        epoch, before = self._latest.get(stage, (0, 0))
        self._latest[stage] = plan.epoch, step.number
        bare = replace(step, activations={}, times=[], vouched=b"", signed=b"")
        return _statement("schedule", plan.epoch, before if epoch == plan.epoch else 0, bare)


def is_genuine(plan: Plan, stage: int, run: Run, excerpt: Excerpt) -> bool:
    """Whether the stage before `stage` sent these very rows."""
    if keeper(plan, stage) == plan.stages[0].node:
        return True
    receipt = excerpt.receipt
    if not _stands(plan, stage, run.step, receipt):
        return False
    if not len(receipt.forms) == len(receipt.digests) == len(excerpt.data):
        return False
    rows = slice(run.row * _DIGEST_BYTES, (run.row + run.rows) * _DIGEST_BYTES)
    return all(
        len(data) == run.rows * form.row_bytes > 0
        and _digests(data, form.row_bytes) == signed[rows]
        for form, signed, data in zip(receipt.forms, receipt.digests, excerpt.data, strict=True)
    )


def _receipt(plan: Plan, stage: int, step: Step) -> Receipt:
    is_signed = keeper(plan, stage) != plan.stages[0].node
    rows, forms, digests = sum(step.num_tokens.values()), [], []
    for name, array in step.activations.items():
        size = array.data.nbytes
        if not (rows and size) or size % rows or array.shape[:1] != (rows,):
            raise ProtocolError("activations that do not have a row for each token.")
        forms.append(Form(name, array.dtype, array.shape[1:], size // rows))
        if is_signed:
            digests.append(_digests(array.data, size // rows))
    try:  # What the leader could not read from a member, that member must not take in.
        checked = msgspec.convert(msgspec.to_builtins(forms), tuple[Form, ...])
    except msgspec.ValidationError as error:
        raise ProtocolError(f"bad activations: {error}.") from None
    return Receipt(checked, digests, step.signed * is_signed)


def _digests(data: bytes | memoryview, row_bytes: int) -> bytes:
    view = memoryview(data)
    starts = range(0, len(view), row_bytes)
    return b"".join([blake3(view[at : at + row_bytes]).digest(_DIGEST_BYTES) for at in starts])


def _stands(plan: Plan, stage: int, number: int, receipt: Receipt) -> bool:
    said = _rows(plan, stage, number, receipt)
    return _is_signed(plan.stages[stage - 1].node, receipt.signature, said)


def _rows(plan: Plan, stage: int, number: int, receipt: Receipt) -> bytes:
    return _statement("rows", plan.epoch, stage, number, receipt.forms, receipt.digests)


def _statement(kind: str, *facts: object) -> bytes:
    """A node's key also signs its TLS handshakes, which none of these can be taken for."""
    return f"p2p-vllm {kind} ".encode() + blake3(msgspec.msgpack.encode(facts)).digest()


def _is_signed(node: str, signature: bytes, statement: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(node)).verify(signature, statement)
    except InvalidSignature:
        return False
    return True
