"""What a server and a fleet both turn away, and in which words."""

import hmac
import os
from collections.abc import Sequence
from typing import Any

from p2p.settings_files import read_dotenv

KEY_VARIABLE = "VLLM_API_KEY"
RETRY_AFTER_S = 5
MAX_BODY_BYTES = 32 * 2**20

NO_KEY = "send this server's API key as `Authorization: Bearer KEY`."
NO_POOLING = "this server generates text. It has no embeddings or scores."
TOO_LARGE = f"a request may be {MAX_BODY_BYTES // 2**20} MiB long at most."

_POOLING = ("embeddings", "embed", "pooling", "classify", "score", "rerank")
_KINDS = {401: "AuthenticationError", 404: "NotFoundError", 502: "BadGateway"}


def configured_key() -> str:
    """From the environment, or else from `.env`. Empty if neither has one."""
    return (os.environ.get(KEY_VARIABLE) or read_dotenv().get(KEY_VARIABLE) or "").strip()


def has_key(authorization: str | None, keys: Sequence[str], encoding: str = "latin-1") -> bool:
    """`encoding` is the one by which the HTTP server made text of the header."""
    scheme, _, given = (authorization or "").partition(" ")
    sent = given.encode(encoding, "surrogateescape")
    matches = [hmac.compare_digest(sent, key.encode()) for key in keys]
    return not keys or (scheme.lower() == "bearer" and any(matches))


def is_pooling(path: str) -> bool:
    return path.rpartition("/")[2] in _POOLING


def body(code: int, message: str) -> dict[str, Any]:
    kind = _KINDS.get(code, "BadRequestError" if code < 500 else "ServiceUnavailable")
    return {"error": {"message": message, "type": kind, "code": code}}


def headers(code: int) -> dict[str, str]:
    return {"Retry-After": str(RETRY_AFTER_S)} if code == 503 else {}
