"""How a server shows that it has a client's key, before the client sends that key or a prompt.

A proof names the address at which the connection arrived. So a program that has taken a dead
server's port gains nothing by passing the challenge on to a live one.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

CHALLENGE, PROOF = "X-P2P-Challenge", "X-P2P-Proof"
SERVER = "X-P2P-Server"  # which one a request is meant for, of several that share a key


def identity(folder: Path) -> str:
    """Of the server whose --url-file is in `folder`."""
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]


def place(address: Sequence[object]) -> str:
    """A socket's address, without an IPv6 zone, which each machine names in its own way."""
    return f"{str(address[0]).partition('%')[0]} {address[1]}"


def challenge(key: str) -> str:
    """It is signed, so that a stranger cannot fetch a proof against which to guess the key."""
    nonce = secrets.token_hex(16)
    return f"{nonce} {_sign(key, 'challenge', nonce)}"


def answer(asked: str, keys: Sequence[str], places: Iterable[str], server: str) -> str:
    """Empty if the challenge was made with none of `keys`."""
    nonce, _, signature = asked.partition(" ")
    for key in keys or [""]:
        if _is_same(signature, _sign(key, "challenge", nonce)):
            return " ".join(_sign(key, asked, at, name) for at in places for name in {"", server})
    return ""


def holds(given: str, asked: str, key: str, places: Iterable[str], server: str) -> bool:
    right = [_sign(key, asked, at, server) for at in places]
    return any(_is_same(each, proof) for each in given.split() for proof in right)


def _sign(key: str, *parts: str) -> str:
    return hmac.new(_bytes(key), _bytes("\n".join(parts)), "sha256").hexdigest()


def _is_same(first: str, second: str) -> bool:
    return hmac.compare_digest(_bytes(first), _bytes(second))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
