"""From a row to its request."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from p2p.data import values as v
from p2p.data.json_files import TOO_DEEP, check_depth
from p2p.data.layout import Layout
from p2p.data.messages import check_messages, check_prompt, holds_chat, is_chat, read_cell
from p2p.data.prompt_rows import MAX_DEPTH, MAX_ROW_CHARS
from p2p.data.sampling import ALIASES, FIELDS, KEYS
from p2p.data.spec import Data
from p2p.data.structured import SPELLINGS
from p2p.data.text import TOO_LONG
from p2p.data.values import BadValue

CHAT, COMPLETION = "/chat/completions", "/completions"
_CHAT_VALUES = ("tools", "tool_choice", "continue_final_message", "add_generation_prompt")
# Columns that are request values, and columns that hold an object of them.
VALUE_COLUMNS = frozenset((*KEYS, *_CHAT_VALUES, "chat_template_kwargs"))
_GROUPS = ("sampling_params", "extra_body")

_PATHS = {prefix + path: path for path in (CHAT, COMPLETION) for prefix in ("/v1", "v1", "")}
_LENGTHS = ("max_tokens", "max_completion_tokens")
_API_NAMES = ("max_completion_tokens", "top_logprobs", "response_format", "structured_outputs")
_TEXT_VALUES = ("stop", "bad_words", "guided_regex", "guided_grammar")
_NEVER_SENT = ("model", "stream", "stream_options")
_NEEDS_CARE = frozenset((*_NEVER_SENT, "extra_body"))


class Bodies:
    def __init__(self, data: Data, layout: Layout, padded: bool) -> None:
        """`padded`: a null at any depth stands for a key that is not there."""
        self._model, self._api, self._padded = data.model, data.api, padded
        self._inputs = layout.input_columns
        self._takes_bodies = data.input_column in (None, "body")
        # Who names the input column has a dataset, whose "seed" or "temperature" is data.
        self._values = {name: name for name in _GROUPS}
        if data.input_column is None:
            self._values |= value_columns([*VALUE_COLUMNS, *layout.columns])
        self.columns = {*self._inputs, *self._values, "body", "url", "method"}
        with v.located("the request values"):
            self._defaults = _flattened(data.request_values)
            _check_sendable(self._defaults)
            if inputs := [key for key in ("prompt", "messages") if key in self._defaults]:
                raise BadValue(f'"{inputs[0]}" comes from each row. Remove it.')
        self._default_length = [key for key in _LENGTHS if key in self._defaults]

    def make(self, row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The path and the body, or BadValue."""
        try:
            path, own = self._from_envelope(row) or self._from_columns(row)
            if self._padded:
                own = _without_nulls(own)
        except RecursionError:
            raise BadValue(TOO_DEEP) from None
        body = {"model": self._model, **self._defaults, **own}
        for key in self._default_length:
            if key not in own and (_LENGTHS[0] in own or _LENGTHS[1] in own):
                del body[key]
        if path == COMPLETION:
            if "max_completion_tokens" in body:
                body["max_tokens"] = body.pop("max_completion_tokens")
        elif body.get("continue_final_message"):
            # Servers add the prompt for a new turn by default, and refuse to do both.
            body.setdefault("add_generation_prompt", False)
        _check_sendable(body)
        return path, body

    def _from_envelope(self, row: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
        """A line of an OpenAI batch file."""
        body = row.get("body")
        if body is None or not self._takes_bodies:
            return None
        if not isinstance(body, dict):
            if any(row.get(name) is not None for name in self._inputs):
                return None
            body = v.mapping("body", read_cell("body", body) if isinstance(body, str) else body)
        method, url = row.get("method"), row.get("url")
        if method != "POST" and method is not None and str(method).upper() != "POST":
            raise v.wrong("method", '"POST"', method)
        own = _flattened(body)
        if url is None:
            path = COMPLETION if "prompt" in own else CHAT
        elif not (path := _PATHS.get(str(url).rstrip("/"), "")):
            raise v.wrong("url", f'"/v1{CHAT}" or "/v1{COMPLETION}"', url)
        key = "messages" if path == CHAT else "prompt"
        if key not in own:
            raise BadValue(f'"body" has no "{key}" (found {v.show_all(own) or "nothing"}).')
        (check_messages if path == CHAT else check_prompt)(key, own[key])
        return path, own

    def _from_columns(self, row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        given = [name for name in self._inputs if row.get(name) is not None]
        if len(given) != 1:
            raise self._not_one_input(row, given)
        [name] = given
        value, is_messages = row[name], name.casefold() == "messages"
        own = {} if self._values.keys().isdisjoint(row) else self._own_values(row)
        if isinstance(value, str) and self._api != "completion":
            if holds_chat(value) or (is_messages and value.lstrip().startswith("[")):
                value = read_cell(name, value)
            elif value and (self._api or is_messages):
                value = [{"role": "user", "content": value}]
        if self._api == "completion" or not (self._api or is_messages or is_chat(value)):
            check_prompt(name, value)
            own["prompt"] = value
            return COMPLETION, own
        check_messages(name, value)
        own["messages"] = value
        return CHAT, own

    def _own_values(self, row: dict[str, Any]) -> dict[str, Any]:
        keys = self._values
        own = {keys[name]: _typed(keys[name], row[name]) for name in row if name in keys}
        if self._padded:
            own = _without_nulls(own)
        if (group := own.pop("sampling_params", None)) is not None:
            own = v.without_nulls(own) | v.mapping("sampling_params", group)
        return dict(_as_in_the_api(*pair) for pair in _flattened(own).items())

    def _not_one_input(self, row: dict[str, Any], given: list[str]) -> BadValue:
        if given:
            return BadValue(f"the row has both {v.show_all(given)}. Name one as the input column.")
        if empty := [name for name in self._inputs if name in row]:
            return BadValue(f"{v.show(empty[0])} is null or empty. Fill it in, or remove the row.")
        wanted = " or ".join(map(v.show, self._inputs))
        return BadValue(f"the row has no {wanted} (found {v.show_all(row) or 'nothing'}).")


def value_columns(columns: Iterable[str]) -> dict[str, str]:
    """The request value that each such column holds. A spreadsheet may say "Max Tokens"."""
    keys = {name: name.lower().replace(" ", "_") for name in columns}
    return {name: key for name, key in keys.items() if key in VALUE_COLUMNS}


def _as_in_the_api(key: str, value: Any) -> tuple[str, Any]:
    """Prompt files have more spellings than a server, which would ignore them without a word."""
    if key in _API_NAMES:
        return key, value
    if key in SPELLINGS:
        return "structured_outputs", SPELLINGS[key](key, value)
    return ALIASES.get(key, key), value


def _typed(key: str, value: Any) -> Any:
    """CSV holds every value as text, and a data frame holds 16 as 16.0 if its column has a gap."""
    name = ALIASES.get(key, key)
    if isinstance(value, str) and (name not in _TEXT_VALUES or value.startswith(('["', "['"))):
        with suppress(BadValue):
            value = read_cell(key, value.lower() if value.lower() in ("true", "false") else value)
    if type(value) is float and (value.is_integer() or math.isnan(value)):
        value = int(value) if value.is_integer() else None
    if value is not None and name in FIELDS:
        FIELDS[name](key, value)
    return value


def _flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Request values as they go on the wire. A null leaves the default in place."""
    flat = v.without_nulls(values)
    if not _NEEDS_CARE.isdisjoint(flat):
        if "extra_body" in flat:
            extra = v.mapping("extra_body", flat.pop("extra_body"))
            flat |= v.without_nulls(extra)
        for key in _NEVER_SENT:
            flat.pop(key, None)
    return flat


def _without_nulls(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if type(value) is list else value


def _check_sendable(body: dict[str, Any]) -> None:
    try:
        sent = msgspec.json.encode(body)
    except RecursionError:
        raise BadValue(TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise BadValue(f"the request cannot be written as JSON ({error}).") from None
    if len(sent) > 2 * MAX_DEPTH and sent.count(b"{") + sent.count(b"[") > MAX_DEPTH:
        check_depth(body)
    if len(sent) > MAX_ROW_CHARS and len(sent.decode()) > MAX_ROW_CHARS:
        raise BadValue(TOO_LONG)
