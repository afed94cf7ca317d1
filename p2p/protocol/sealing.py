"""Takes a step's text out of it for the stages in the middle, which need only its shape.

The first stage seals the text for the last, with a key that the scheduler gave to those two.
"""

import secrets

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from msgspec.structs import replace

from p2p.protocol.messages import Anchor, Grammar, NewRequest, ProtocolError, Sampled, Step
from p2p.protocol.wire import Count, Wire

_NONCE_BYTES = 12
_ROUND_BYTES = 64  # or the size of a short text would say how large its token ids are


class _Text(Wire):
    new: list[NewRequest]
    grammar: Grammar | None
    drafts: dict[str, list[Count]]
    anchors: dict[str, Anchor]


def new_key() -> bytes:
    return ChaCha20Poly1305.generate_key()


class Seal:
    def __init__(self, key: bytes) -> None:
        self._cipher = ChaCha20Poly1305(key)

    def close(self, step: Step) -> Step:
        """Every token id becomes 0. The last stage knows what it sampled, and is not told."""
        sealed = b""
        if step.new or step.grammar or step.drafts or step.anchors:
            text = msgspec.msgpack.encode(_Text(step.new, step.grammar, step.drafts, step.anchors))
            text += b"\1" + bytes(-(len(text) + 1) % _ROUND_BYTES)
            nonce = secrets.token_bytes(_NONCE_BYTES)
            sealed = nonce + self._cipher.encrypt(nonce, text, b"%d" % step.number)
        return replace(
            step,
            new=[replace(r, token_ids=[0] * len(r.token_ids), sampling=None) for r in step.new],
            grammar=None,
            drafts={id_: [0] * len(tokens) for id_, tokens in step.drafts.items()},
            sampled={
                id_: Sampled([0] * len(each.tokens), each.num_rejected)
                for id_, each in step.sampled.items()
            },
            anchors={id_: Anchor(each.position, 0) for id_, each in step.anchors.items()},
            sealed=sealed,
        )

    def open(self, step: Step) -> Step:
        if not (step.sealed or step.new or step.grammar or step.drafts or step.anchors):
            return step
        nonce, data = step.sealed[:_NONCE_BYTES], step.sealed[_NONCE_BYTES:]
        try:
            padded = self._cipher.decrypt(nonce, data, b"%d" % step.number)
        except (InvalidTag, ValueError):
            raise ProtocolError("a stage has changed what was sealed for the last one.") from None
        text = msgspec.msgpack.decode(padded.rstrip(b"\0")[:-1], type=_Text)
        return replace(step, **msgspec.structs.asdict(text), sealed=b"")
