"""A line of `generate`'s results: how it is made, and whether one that was read is a request's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2p.data import values as v
from p2p.data.prompts import Request
from p2p.data.results.origin import digest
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


def sealed(records: list[dict[str, Any]], request: Request, origin_id: str) -> list[dict[str, Any]]:
    """All of a request's records, marked so that a reader can tell when a part is missing."""
    # The version is last on its line, so that a line that was cut short lacks it.
    seal = {"origin": _mark(request, origin_id), "n": len(records), "version": FORMAT_VERSION}
    return [record | seal for record in records]


def is_answer(record: Any) -> bool:
    """Whether a value read from a results file is an answer, and not an error record."""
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
    index, n = record["index"], record["n"]
    if not (type(index) is type(n) is int and 0 <= index < n):
        raise v.wrong("index", 'a whole number below "n"', index)
    return record["finish_reason"] != "error"


def mismatch(
    record: dict[str, Any], request: Request | None, origin_id: str, missing_record: Path | None
) -> str | None:
    """Why the record is no answer to the request with its id, if it is not."""
    if request is None:
        return f"{_name(record)} answers none of the prompts. {_OTHER_PROMPTS}"
    wanted = {
        "prompt": request.prompt,
        "messages": request.messages,
        "n": request.sampling.get("n", record["n"]),
    }
    for key, value in wanted.items():
        if record.get(key) != value:
            return (
                f'{_name(record)} differs from {request.where} in "{key}": '
                f"{v.show(record.get(key))} against {v.show(value)}. {_OTHER_PROMPTS}"
            )
    if "origin" not in record or record["origin"] == _mark(request, origin_id):
        return None
    if missing_record:
        raise BadValue(
            f"{_name(record)} was made with another model, other settings or other sampling "
            f"values. {missing_record} would say which, but is missing. Resume with the "
            "command that wrote this file, or choose another --output-file."
        )
    return (
        f"{_name(record)} was made with other sampling values than {request.where} has, or "
        f"by another run. {_OTHER_PROMPTS}"
    )


def with_extra(record: dict[str, Any], request: Request) -> dict[str, Any]:
    """A row's other columns are not sent, so its answer outlasts a change to them."""
    if record.get("extra", {}) == request.extra:
        return record
    seal = {key: record[key] for key in ("origin", "n", "version") if key in record}
    rest = {key: record[key] for key in record if key != "extra" and key not in seal}
    return rest | ({"extra": request.extra} if request.extra else {}) | seal


def _mark(request: Request, origin_id: str) -> str:
    return digest([origin_id, request.sampling]) if request.sampling else origin_id


def _name(record: dict[str, Any]) -> str:
    return f"the result for the id {v.show(record['id'])}"
