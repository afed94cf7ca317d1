"""Requests, from a prompt file or from the command line."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from p2p.data import values as v
from p2p.data.decoding import read_text
from p2p.data.escaping import json_line
from p2p.data.prompt_messages import check_messages
from p2p.data.prompt_rows import MAX_DEPTH, Row, split_rows
from p2p.data.sampling import KEYS, REFUSED, check_sampling
from p2p.data.values import BadValue
from p2p.errors import P2PError

log = logging.getLogger(__name__)

_INPUTS = ("prompt", "messages")
# Objects that hold nothing but sampling values.
_SAMPLING_GROUPS = ("sampling_params", "sampling", "extra_body")
_SETTINGS = (*KEYS, *_SAMPLING_GROUPS)
_TAKEN = frozenset((*KEYS, *REFUSED))
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Request:
    """One row. It has a `prompt` or `messages`, never both."""

    id: str | int
    prompt: str | None
    messages: list[dict[str, Any]] | None
    sampling: dict[str, Any]
    where: str = field(compare=False)
    # The row's other columns, which its results repeat.
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def input(self) -> dict[str, Any]:
        return {"prompt": self.prompt} if self.messages is None else {"messages": self.messages}

    def to_json(self) -> str:
        """A row that reads back as this request."""
        sampling = dict(sorted(self.sampling.items()))
        return json_line({"id": self.id, **self.input, **sampling, **self.extra})


def read_requests(path: str, *, chat: bool = False) -> list[Request]:
    """Read and check a whole prompt file. "-" is standard input."""
    name = "standard input" if path == "-" else path
    requests = _requests(split_rows(read_text(path, name), name), chat)
    if not requests:
        raise P2PError(f"{name} holds no prompts.")
    if columns := dict.fromkeys(key for request in requests for key in request.extra):
        log.warning(
            '%s: not sent to the model, only copied to the results under "extra": %s',
            name,
            v.show_all(columns),
        )
    return requests


def requests_from_texts(texts: Sequence[str], *, chat: bool = False) -> list[Request]:
    return _requests(((f"prompt {n}", text) for n, text in enumerate(texts, 1)), chat)


def _requests(rows: Iterable[Row], chat: bool) -> list[Request]:
    by_id: dict[str | int, Request] = {}
    for position, (where, row) in enumerate(rows):
        with v.located(where):
            request = _request(row, position, where, chat)
        first = by_id.setdefault(request.id, request)
        if first is not request:
            raise P2PError(
                f"{where}: the id {v.show(request.id)} is already that of {first.where}. "
                "Give each row its own id; a row without one has its position, from 0."
            )
    return list(by_id.values())


def _request(value: Any, position: int, where: str, chat: bool) -> Request:
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise BadValue(f'a row must be an object such as {{"prompt": "..."}}, not {_kind(value)}.')
    _check_text(value)
    row = _without_envelope(value)
    prompt, messages = _take_input(row)
    if chat and prompt is not None:
        prompt, messages = None, [{"role": "user", "content": prompt}]
    own_id = row.pop("id", None)
    sampling = check_sampling(_take_sampling(row), where)
    return Request(
        position if own_id is None else _id(own_id),
        prompt,
        messages,
        sampling,
        where,
        v.finite(row),
    )


def _kind(value: Any) -> str:
    return "a list" if isinstance(value, list) else v.show(value)


def _check_text(row: dict[str, Any]) -> None:
    for pair in v.leaves("the row", row, MAX_DEPTH):
        for each in pair:
            if isinstance(each, str) and not each.isascii() and (half := _SURROGATE.search(each)):
                raise BadValue(
                    f"{v.show(half[0])} is not a character: the text was cut inside one, or is "
                    "not UTF-8. Remove it."
                )


def _without_envelope(row: dict[str, Any]) -> dict[str, Any]:
    """A line of an OpenAI batch file keeps its request in "body"."""
    body = row.get("body")
    if "custom_id" not in row or not isinstance(body, dict):
        return row
    rest = {key: row[key] for key in row if key not in ("custom_id", "method", "url", "body")}
    return _merged(_merged({"id": row["custom_id"]}, rest), body)


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = dict(first)
    for key, value in second.items():
        if merged.get(key) is None:
            merged[key] = value
        elif value is not None and value != merged[key]:
            raise BadValue(f"{v.show(key)} is given twice, with different values. Keep one.")
    return merged


def _take_input(row: dict[str, Any]) -> tuple[str | None, list[dict[str, Any]] | None]:
    nulls = [key for key in _INPUTS if key in row and row[key] is None]
    prompt, messages = (row.pop(key, None) for key in _INPUTS)
    if prompt is not None and messages is not None:
        raise BadValue('the row has both "prompt" and "messages". Keep one, or rename the other.')
    if messages is not None:
        return None, check_messages("messages", messages)
    # Chat data sets often keep a conversation under "prompt".
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return None, check_messages("prompt", prompt)
    if prompt is not None:
        return v.text("prompt", prompt), None
    if nulls:
        raise BadValue(f'"{nulls[0]}" is null. Fill it in, or remove the row.')
    found = [key for key in row if v.near_miss(key, _INPUTS)] or list(row)
    raise BadValue(f'no "prompt" or "messages" key (found {v.show_all(found) or "none"}).')


def _take_sampling(row: dict[str, Any]) -> dict[str, Any]:
    sampling = {key: row.pop(key) for key in list(row) if key in _TAKEN}
    for group in _SAMPLING_GROUPS:
        if (values := row.pop(group, None)) is not None:
            sampling = _merged(sampling, v.mapping(group, values))
    for key in row:
        if meant := v.near_miss(key, _SETTINGS):
            raise BadValue(
                f'unknown key {v.show(key)}. Did you mean "{meant}"? '
                'If it is data of your own, rename it or move it into "metadata".'
            )
    return sampling


def _id(value: Any) -> str | int:
    # Past 2**53 a float has lost digits, and two ids may have become one.
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if type(value) not in (str, int):
        raise v.wrong("id", "a string or a whole number", value)
    return value
