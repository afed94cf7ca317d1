"""The words in which a server and a fleet turn a request away."""

import json
from typing import Any, NamedTuple

KEY_VARIABLE = "VLLM_API_KEY"
RETRY_AFTER_S = 5
MAX_BODY_BYTES = 32 * 2**20
BROKEN_WAIT_S = 10  # how long a new request waits for a broken ring

NO_KEY = "send this server's API key as `Authorization: Bearer KEY`."
NO_POOLING = "this server generates text. It has no embeddings or scores."
NO_TEXT = "this server has a pooling model, which generates no text. Ask /v1/embeddings."
TOO_LARGE = f"a request may be {MAX_BODY_BYTES // 2**20} MiB long at most."

_KINDS = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    502: "BadGateway",
}


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: dict[str, str]


def as_json(status: int, value: dict[str, Any]) -> Answer:
    retry = {"Retry-After": str(RETRY_AFTER_S)} if status == 503 else {}
    return Answer(status, json.dumps(value).encode(), {"Content-Type": "application/json"} | retry)


def error(status: int, message: str, /, **more: Any) -> Answer:
    kind = _KINDS.get(status, "BadRequestError" if status < 500 else "ServiceUnavailable")
    return as_json(status, more | {"error": {"message": message, "type": kind, "code": status}})
