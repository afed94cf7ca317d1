"""What a row means, and the body that asks a server for it."""

import math
from collections import deque
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from p2p.data import embeddings, sampling
from p2p.data import values as v
from p2p.data.cells import read_cell, without_padding
from p2p.data.layout import ID_COLUMNS, INPUT_COLUMNS, Layout
from p2p.data.messages import check_messages, check_prompt, holds_chat, is_chat, with_system
from p2p.data.sampling import GROUPS, KEYS, read_values
from p2p.data.spec import Data
from p2p.data.values import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LONG, BadValue
from p2p.errors import P2PError

CHAT, COMPLETION, EMBEDDING = "/chat/completions", "/completions", "/embeddings"
INPUT_KEYS = {CHAT: "messages", COMPLETION: "prompt", EMBEDDING: "input"}
SYSTEM = "system"

_KNOWN = frozenset((*KEYS, *GROUPS))
_PATHS = {prefix + path: path for path in INPUT_KEYS for prefix in ("/v1", "v1", "")}
_ENVELOPE = ("body", "url", "method")
_SOURCE_CODE = ("guided_regex", "guided_grammar", "chat_template")
_MAX_REMEMBERED = 1024
_STRINGS = ("stop", "bad_words")


class Meaning(NamedTuple):
    path: str
    input: Any  # messages for CHAT, otherwise a prompt
    values: dict[str, Any]  # as written
    others: dict[str, Any]  # what else the body of a batch line has, which only a server can judge
    taken: tuple[str, ...]  # the columns that gave all this; the rest are the user's own


class UsedColumns(Container[str]):
    """Those that make an id or a request. A table need not read the others."""

    def __init__(self, data: Data, layout: Layout) -> None:
        self._fixed = {layout.id_column, *ID_COLUMNS, *layout.input_columns, *_ENVELOPE}
        self._fixed.add(_system_column(data, layout))
        self._is_named = data.input_column is not None

    def __contains__(self, name: Any) -> bool:
        return name in self._fixed or any(value_columns((name,), self._is_named))


class Bodies:
    def __init__(self, data: Data, layout: Layout) -> None:
        self._data, self._inputs = data, tuple(layout.input_columns)
        self._takes_bodies = data.input_column in (None, "body")
        self._is_named = data.input_column is not None
        self._system = _system_column(data, layout)
        if data.system and data.api in ("completion", "embedding"):
            raise P2PError(f"a system message is for chats, and the API type is {data.api}.")
        with v.located("the request values"):
            if inputs := [key for key in INPUT_COLUMNS if key in data.request_values]:
                raise BadValue(f'"{inputs[0]}" comes from each row. Remove it.')
            for_text, self._for_embeddings = embeddings.divide(data.request_values, data.api)
            self._defaults = read_values(for_text, data.server)
            self._made: dict[tuple[str, str], dict[str, Any]] = {}
            _check_sendable(self._values_for(CHAT, {}))

    def make(self, meaning: Meaning) -> dict[str, Any]:
        """The body, or BadValue."""
        path, given, values, others, _ = meaning
        body = {"model": self._data.model, INPUT_KEYS[path]: given}
        if path == EMBEDDING:
            others = embeddings.for_server(self._for_embeddings, values | others)
        else:
            body |= self._values_for(path, values)
        for key in others:
            if key not in sampling.NEVER_SENT:
                body[key] = others[key]
        _check_sendable(body)
        return body

    def problem_with_values(self, meaning: Meaning) -> str | None:
        """What `make` would say of them, at less cost."""
        try:
            if meaning.path == EMBEDDING:
                embeddings.for_server(self._for_embeddings, meaning.values)
            else:
                self._values_for(meaning.path, meaning.values)
        except BadValue as problem:
            return str(problem)
        return None

    def asked(self, given: Any, system: Any, values: dict[str, Any]) -> Meaning:
        """What a function asks for. Its text is a chat unless the API type says otherwise."""
        if self._data.api in ("completion", "embedding"):
            if system:
                raise BadValue(f"a system message is for chats, not the {self._data.api} API.")
            check_prompt("prompt", given)
            path = COMPLETION if self._data.api == "completion" else EMBEDDING
            return Meaning(path, given, values, {}, ())
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        check_messages("messages", messages)
        return Meaning(CHAT, with_system(messages, system, self._data.system), values, {}, ())

    def _values_for(self, path: str, own: dict[str, Any]) -> dict[str, Any]:
        """Rows mostly share their values, so those are checked once."""
        if (made := self._made.get(key := (path, repr(own)))) is None:
            values = self._defaults | read_values(own, self._data.server)
            made = sampling.for_server(values, path == CHAT, self._data.server)
            if len(self._made) < _MAX_REMEMBERED and len(key[1]) < 1 << 13:
                self._made[key] = made
        return made

    def read(self, row: dict[str, Any], padded: bool) -> Meaning:
        """`padded`: the row is a table's, where a null at any depth stands for a missing key."""
        try:
            keys, misspelt = value_columns(tuple(row), self._is_named)
            if misspelt:
                _refuse_misspelt(name for name in misspelt if row[name] is not None)
            if padded:
                used = (*keys, *self._inputs, "body")
                row = row | {name: without_padding(row[name]) for name in used if name in row}
            given = {key: _cell(key, row[name]) for name, key in keys.items()} if keys else {}
            taken = (*keys, *self._inputs)
            others: dict[str, Any] = {}
            system = _gap_as_none(row[self._system]) if self._system in row else None
            has_system = self._system in row or bool(self._data.system)
            if envelope := self._from_envelope(row):
                path, value, others = envelope
                given |= {key: others.pop(key) for key in list(others) if key in _KNOWN}
                if others:
                    _refuse_misspelt(others)
                taken += _ENVELOPE
            else:
                path, value = self._from_columns(row, has_system)
            if path == CHAT and has_system:
                value, taken = with_system(value, system, self._data.system), (*taken, self._system)
            elif path == COMPLETION and self._data.system:
                raise BadValue("the row is a plain completion, which takes no system message.")
            elif path == EMBEDDING and not envelope:  # A "seed" beside a text is data.
                given = {key: given[key] for key in GROUPS if key in given}
            return Meaning(path, value, given, others, taken)
        except RecursionError:
            raise BadValue(TOO_DEEP) from None

    def _from_envelope(self, row: dict[str, Any]) -> tuple[str, Any, dict[str, Any]] | None:
        """A line of an OpenAI batch file."""
        body = row.get("body")
        if body is None or not self._takes_bodies:
            return None
        is_request = isinstance(body, dict) and not body.keys().isdisjoint(INPUT_KEYS.values())
        if not is_request and any(row.get(name) is not None for name in self._inputs):
            return None
        own = v.mapping("body", read_cell("body", body) if isinstance(body, str) else body)
        own, method, url = v.without_nulls(own), row.get("method"), row.get("url")
        if method != "POST" and method is not None and str(method).upper() != "POST":
            raise v.wrong("method", '"POST"', method)
        if url is None and self._data.api == "embedding":
            path = EMBEDDING
        elif url is None:
            path = COMPLETION if "prompt" in own else CHAT
        elif not (path := _PATHS.get(str(url).rstrip("/"), "")):
            raise v.wrong("url", f'"/v1{CHAT}", "/v1{COMPLETION}" or "/v1{EMBEDDING}"', url)
        if (key := INPUT_KEYS[path]) not in own:
            raise BadValue(f'"body" has no "{key}" (found {v.show_all(own) or "nothing"}).')
        (check_messages if path == CHAT else check_prompt)(key, own[key])
        return path, own.pop(key), own

    def _from_columns(self, row: dict[str, Any], has_system: bool) -> tuple[str, Any]:
        given = [name for name in self._inputs if row.get(name) is not None]
        if len(given) != 1:
            raise self._not_one_input(row, given)
        [name], api = given, self._data.api or ("chat-completion" if has_system else None)
        value, is_messages = row[name], name.casefold() == "messages"
        if api == "embedding":
            check_prompt(name, value)
            return EMBEDDING, value
        if isinstance(value, str) and api != "completion":
            if holds_chat(value) or (is_messages and value.lstrip().startswith("[")):
                value = read_cell(name, value)
            elif value and (api or is_messages):
                value = [{"role": "user", "content": value}]
        if api == "completion" or not (api or is_messages or is_chat(value)):
            check_prompt(name, value)
            return COMPLETION, value
        check_messages(name, value)
        return CHAT, value

    def _not_one_input(self, row: dict[str, Any], given: list[str]) -> BadValue:
        if given:
            return BadValue(f"the row has both {v.show_all(given)}. Name one as the input column.")
        if empty := [name for name in self._inputs if name in row]:
            return BadValue(f"{v.show(empty[0])} is null or empty. Fill it in, or remove the row.")
        wanted = " or ".join(map(v.show, self._inputs))
        return BadValue(f"no {wanted} key (found {v.show_all(row) or 'nothing'}).")


def _system_column(data: Data, layout: Layout) -> Any:
    """None if the rows have none to read."""
    name = next((each for each in layout.columns if each.casefold() == SYSTEM), SYSTEM)
    is_free = name not in (layout.id_column, *layout.input_columns)
    return name if data.reads_system_column and is_free else None


@lru_cache(maxsize=256)
def value_columns(columns: tuple[str, ...], is_named: bool) -> tuple[dict[str, str], list[str]]:
    """The request value that each such column holds, and the columns that nearly are such.

    Who names the input column has a dataset, whose "seed" or "temperature" is data.
    """
    if is_named:
        return {name: name for name in columns if name in GROUPS}, []
    # A spreadsheet may say "Max Tokens".
    keys = {name: str(name).lower().replace(" ", "_") for name in columns}
    misspelt = [name for name in columns if keys[name] not in _KNOWN and sampling.misspelt([name])]
    return {name: key for name, key in keys.items() if key in _KNOWN}, misspelt


def _refuse_misspelt(keys: Iterable[str]) -> None:
    if miss := sampling.misspelt(keys):
        raise BadValue(
            f'unknown key {v.show(miss[0])}. Did you mean "{miss[1]}"? '
            "If it is data of your own, rename it, or name the input column."
        )


def _cell(key: str, value: Any) -> Any:
    """CSV holds a list or an object as text, and a data frame holds a gap as NaN."""
    if isinstance(value, str) and key not in _SOURCE_CODE:
        if sampling.ALIASES.get(key, key) in _STRINGS:
            is_list = value.startswith(('["', "['", "[]")) and value.endswith("]")
            return read_cell(key, value) if is_list else value
        if value.lstrip().startswith(("[", "{")):
            return read_cell(key, value)
        return None if value in ("NaN", "null") else value
    return _gap_as_none(value)


def _gap_as_none(value: Any) -> Any:
    return None if type(value) is float and math.isnan(value) else value


def _check_sendable(body: dict[str, Any]) -> None:
    try:
        sent = msgspec.json.encode(body)
    except RecursionError:
        raise BadValue(TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise BadValue(f"the request cannot be written as JSON ({error}).") from None
    if len(sent) > 2 * MAX_DEPTH and sent.count(b"{") + sent.count(b"[") > MAX_DEPTH:
        deque(v.leaves(body), maxlen=0)
    if len(sent) > MAX_ROW_CHARS and len(sent.decode()) > MAX_ROW_CHARS:
        raise BadValue(TOO_LONG)
