"""Rows as the requests of `generate`, which runs the engine itself."""

import logging
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from p2p.data import sampling
from p2p.data import values as v
from p2p.data.bodies import CHAT, EMBEDDING, SYSTEM, Meaning, value_columns
from p2p.data.escaping import json_line
from p2p.data.layout import ID_COLUMNS, INPUT_COLUMNS
from p2p.data.messages import check_prompt, text_only, with_system
from p2p.data.rows import Rows
from p2p.data.source import in_temporary_folder
from p2p.data.spec import Data
from p2p.data.text import check_characters
from p2p.data.values import BadValue

log = logging.getLogger(__name__)

_MAX_COLUMNS_NAMED = 100
_READ = {*ID_COLUMNS, *INPUT_COLUMNS, SYSTEM, "body"}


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
        names = {name.casefold() for name in self.extra} & _READ
        is_data = not names and not any(value_columns(tuple(self.extra), False))
        extra = self.extra if is_data else {"metadata": self.extra}
        return json_line(
            {"id": self.id, **self.input, **dict(sorted(self.sampling.items())), **extra}
        )


class Requests(Sequence[Request]):
    """Kept in a file with no name, so that neither memory nor a change to the input matters."""

    def __init__(self, requests: Iterable[Request], files: Sequence[Path] = ()) -> None:
        self.files, self._ends = list(files), array("q", [0])
        with in_temporary_folder():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)
            for request in requests:
                size = self._file.write(pickle.dumps(tuple(vars(request).values())))
                self._ends.append(self._ends[-1] + size)
            self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        start, end = self._ends[at : at + 2]
        return Request(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))


def read_requests(
    data: Data | str | Path, *, chat: bool = False, defaults: Mapping[str, Any] | None = None
) -> Requests:
    """Checks the whole input, each row also together with the sampling values in `defaults`."""
    rows = Rows(data if isinstance(data, Data) else Data(str(data), "", server=None))
    return Requests(_requests(rows, chat, defaults or {}), rows.files)


def _requests(rows: Rows, chat: bool, defaults: Mapping[str, Any]) -> Iterator[Request]:
    columns: dict[str, Any] = {}
    for own, where, row, meaning in rows.meanings():
        with v.located(where):
            request = _request(own, where, row, meaning, chat)
        if request.sampling and defaults:
            with v.located(f"{where}, with the sampling flags"):
                sampling.check_together({**defaults, **request.sampling})
        if len(columns) < _MAX_COLUMNS_NAMED:
            columns |= request.extra
        yield request
    columns.pop("model", None)  # It may name an adapter.
    if columns:
        shown = v.show_all(columns)
        log.warning('not sent to the model, only copied to the results under "extra": %s', shown)


def _request(own: str | int, where: str, row: dict, meaning: Meaning, chat: bool) -> Request:
    if meaning.path == EMBEDDING:
        raise BadValue("an embedding needs a server. Use `p2p batch run`.")
    values = meaning.values and sampling.read_for_engine(meaning.values)
    if extra := {name: row[name] for name in row if name not in meaning.taken} | meaning.others:
        try:  # A table may hold dates and bytes.
            extra = v.finite(msgspec.to_builtins(extra, enc_hook=str, str_keys=True))
        except (TypeError, RecursionError) as error:
            raise BadValue(f"the row cannot be written as JSON ({error}).") from None
    if meaning.path == CHAT:
        return Request(own, None, text_only(meaning.input), values, where, extra)
    if not isinstance(meaning.input, str):
        raise v.wrong("prompt", "a string without a server", meaning.input)
    return Request(own, *_input(meaning.input, chat), values, where, extra)


def _input(
    text: str, chat: bool, system: str | None = None
) -> tuple[str | None, list[dict[str, Any]] | None]:
    if chat or system:
        return None, with_system([{"role": "user", "content": text}], None, system)
    return text, None


def requests_from_texts(
    texts: Sequence[str], *, chat: bool = False, system: str | None = None
) -> list[Request]:
    requests = []
    for at, text in enumerate(texts):
        with v.located(where := f"prompt {at + 1}"):
            check_prompt("prompt", text)
            check_characters(text + (system or ""))
        requests.append(Request(at, *_input(text, chat, system), {}, where))
    return requests
