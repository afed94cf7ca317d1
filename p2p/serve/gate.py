"""What every request to a server or a fleet passes first, whichever framework carries it."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from p2p.origins import Headers, Origins
from p2p.serve import proof, refusals
from p2p.serve.refusals import Answer

HEALTH = ("/health", "/ping")
# vLLM's own check of the key covers /v1, and leaves /invocations and /tokenize open.
_OPEN = (*HEALTH, "/metrics", "/ring", "/")


@dataclass(frozen=True)
class Gate:
    origins: Origins = field(default_factory=Origins)
    keys: Sequence[str] = field(default=(), repr=False)
    identity: str = ""

    def answer(
        self, method: str, path: str, headers: Headers, address: Sequence[object]
    ) -> Answer | None:
        """None lets the request in. `address` is our end of its connection."""
        if objection := self.origins.objection(headers):
            return refusals.error(403, objection)
        if method == "OPTIONS":  # a browser asks before it sends the key
            return Answer(204, b"", {})
        if asked := headers.get(proof.CHALLENGE):
            # Behind a tunnel, clients know it by another address than it does itself.
            places = proof.place(address), *self.origins.allowed
            if given := proof.answer(asked, self.keys, places, self.identity):
                return Answer(204, b"", {proof.PROOF: given})
            return refusals.error(401, "the challenge was not made with this server's API key.")
        if path not in _OPEN and not self.has_key(headers):
            return refusals.error(401, refusals.NO_KEY)
        length = headers.get("content-length") or ""
        if length.isdecimal() and float(length) > refusals.MAX_BODY_BYTES:
            return refusals.error(413, refusals.TOO_LARGE)
        return None

    def has_key(self, headers: Headers) -> bool:
        """Header values are UTF-8, with surrogates for any other bytes."""
        scheme, _, given = (headers.get("authorization") or "").partition(" ")
        sent = given.encode(errors="surrogateescape")
        matches = [hmac.compare_digest(sent, key.encode()) for key in self.keys]
        return not self.keys or (scheme.lower() == "bearer" and any(matches))
