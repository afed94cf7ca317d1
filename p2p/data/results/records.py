"""The record of one completion: how it is made, and whether one that was read is a request's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from p2p.data import values as v
from p2p.data.prompts import Request
from p2p.data.values import BadValue

FORMAT_VERSION = 1

_ALWAYS = ("id", "index", "n", "completion", "finish_reason", "version")
_OTHER_PROMPTS = "Resume with the prompts that wrote this file, or choose another --output-file."


@dataclass(frozen=True)
class Completion:
    index: int
    text: str
    finish_reason: str
    token_ids: list[int]
    logprobs: list[dict] | None = None


def make_record(request: Request, completion: Completion, prompt_tokens: int) -> dict[str, Any]:
    record = {
        "id": request.id,
        "index": completion.index,
        **request.input,
        "completion": completion.text,
        "finish_reason": completion.finish_reason,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": len(completion.token_ids),
        "token_ids": list(completion.token_ids),
    }
    if completion.logprobs is not None:
        record["logprobs"] = completion.logprobs
    if request.extra:
        record["extra"] = request.extra
    return record


def sealed(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All of a request's records, marked so that a reader can tell when a part is missing."""
    # The version is last on its line, so that a line that was cut short lacks it.
    return [record | {"n": len(records), "version": FORMAT_VERSION} for record in records]


def is_error(record: Mapping[str, Any]) -> bool:
    return record["finish_reason"] == "error"


def owner(record: Any, requests: Mapping[str | int, Request]) -> Request:
    """The request, among `requests` by id, that a value read from a results file answers."""
    _check_shape(record)
    name = f"the result for the id {v.show(record['id'])}"
    request = requests.get(record["id"])
    if request is None:
        raise BadValue(f"{name} answers none of the prompts. {_OTHER_PROMPTS}")
    wanted = {
        "prompt": request.prompt,
        "messages": request.messages,
        "extra": request.extra or None,
    }
    if "n" in request.sampling and not is_error(record):
        wanted["n"] = request.sampling["n"]
    for key, value in wanted.items():
        if record.get(key) != value:
            raise BadValue(
                f'{name} differs from {request.where} in "{key}": {v.show(record.get(key))} '
                f"against {v.show(value)}. {_OTHER_PROMPTS}"
            )
    return request


def _check_shape(record: Any) -> None:
    for key in _ALWAYS:
        if not isinstance(record, dict) or record.get(key) is None:
            raise BadValue(
                f'not a result: it has no "{key}". Remove the line, or choose another '
                "--output-file."
            )
    if record["version"] != FORMAT_VERSION:
        raise BadValue(
            f"the result has format version {v.show(record['version'])}, and this release reads "
            f"{FORMAT_VERSION}. Resume with the release that wrote it."
        )
    if type(record["id"]) not in (str, int):
        raise v.wrong("id", "a string or a whole number", record["id"])
    v.integer(0, v.integer(1)("n", record["n"]) - 1)("index", record["index"])
