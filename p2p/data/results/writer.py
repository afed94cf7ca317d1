"""`generate`'s results: a record for each completion, and the choice of where they go."""

import logging
import os
import stat
import sys
from array import array
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any, Self

from p2p.data.escaping import json_line, printable
from p2p.data.prompts import Request
from p2p.data.results.completions import Completion, make_record, sealed
from p2p.data.results.disk import cannot_write
from p2p.data.results.ordered_store import BESIDE, OrderedStore
from p2p.data.results.origin import Origin
from p2p.data.results.overlap import would_read
from p2p.data.results.stream import Stream
from p2p.errors import P2PError

__all__ = ["Completion", "ResultWriter", "print_requests"]

log = logging.getLogger(__name__)

_STDOUT_NAMES = ("-", "/dev/stdout")


class ResultWriter:
    """Takes results in any order and writes them in the order of `requests`.

    Leaving the context, for whatever reason, writes those that still wait for an earlier one.
    With `resume`, the results that `path` holds are kept. `pending` lists the positions to run.
    `find_origin` is told whether its answer is for a file, and so must cover every byte of weights.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        path: Path | None,
        find_origin: Callable[[bool], Origin],
        *,
        inputs: Sequence[str | Path] = (),
        resume: bool = False,
    ) -> None:
        if resume:
            _refuse_stream(path)
        self._requests, positions = requests, range(len(requests))
        self._output = output = _open_output(path, inputs, len(requests))
        self._is_terminal = isinstance(output, Stream) and output.is_terminal
        try:
            if isinstance(output, OrderedStore):
                self._origin_id = output.begin(find_origin(True), requests, resume)
                self.pending = array("q", filterfalse(output.holds, positions))
            else:
                self._origin_id = "" if self._is_terminal else find_origin(False).id
                self.pending = array("q", positions)
        except BaseException:
            output.close()
            raise
        self._is_open = bytearray(len(requests))
        for position in self.pending:
            self._is_open[position] = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        try:
            self._output.close()
        except P2PError as problem:
            if kind is None:
                raise
            # What ended the run stays the error that the user sees last.
            if str(problem) != str(error):
                log.error("%s", problem)

    def finish(
        self,
        position: int,
        completions: list[Completion],
        *,
        prompt_tokens: int,
        prompt_logprobs: list | None = None,
        prompt_token_id_logprobs: list[list[float]] | None = None,
    ) -> None:
        request, records = self._requests[position], []
        for completion in sorted(completions, key=lambda each: each.index):
            record = make_record(request, completion, prompt_tokens)
            if prompt_logprobs is not None:
                record["prompt_logprobs"] = prompt_logprobs
            if prompt_token_id_logprobs is not None:
                record["prompt_token_id_logprobs"] = prompt_token_id_logprobs
            records.append(record)
        self._put(position, request, records)

    def fail(self, position: int, message: str) -> None:
        request = self._requests[position]
        record = make_record(request, Completion(0, "", "error", []), 0)
        self._put(position, request, [record | {"error": message}])

    def _put(self, position: int, request: Request, records: list[dict[str, Any]]) -> None:
        if not self._is_open[position]:
            raise ValueError(f"request {position} has a result already")
        self._is_open[position] = 0
        records = sealed(records, request, self._origin_id)
        if self._is_terminal:
            text = "".join(_readable(record, len(records)) for record in records)
        else:
            text = "".join(json_line(record) + "\n" for record in records)
        self._output.put(position, text)


def print_requests(requests: Sequence[Request], *, inputs: Sequence[str | Path] = ()) -> None:
    """Print rows that read back as `requests`. Unlike `print`, this is UTF-8 in any locale."""
    with closing(_open_output(None, inputs, 0)) as output:
        for position, request in enumerate(requests):
            output.put(position, request.to_json() + "\n")


def _readable(record: dict[str, Any], siblings: int) -> str:
    label = f"{record['id']}, {record['index'] + 1} of {siblings}" if siblings > 1 else record["id"]
    asked = record.get("prompt") or record["messages"][-1].get("content", "")
    if isinstance(asked, list):
        asked = " ".join(part["text"] for part in asked)
    asked = " ".join(asked.split())
    lines = [f"[{label}] {asked if len(asked) <= 200 else asked[:197] + '...'}"]
    if "error" in record:
        lines.append(f"(error: {record['error']})")
    else:
        lines.append(record["completion"])
        lines += [
            f"{key}: {json_line(record[key])}"
            for key in ("logprobs", "prompt_logprobs", "prompt_token_id_logprobs")
            if key in record
        ]
        lines.append(f"({record['finish_reason']}; tokens: {record['completion_tokens']})")
    return printable("\n".join(lines)) + "\n\n"


def _open_output(
    path: Path | None, inputs: Sequence[str | Path], count: int
) -> OrderedStore | Stream:
    sources = {_regular_file(0 if each == "-" else each) for each in inputs} - {None}
    if path is None or str(path) in _STDOUT_NAMES:
        if sys.stdout is None:
            raise P2PError("standard output is closed. Name a file with --output-file.")
        _refuse_input(sources, 1, "standard output")
        return Stream(sys.stdout, "standard output")
    path = path.expanduser()
    _refuse_input(sources, path, str(path))
    try:
        if _is_stream(path):
            return Stream(path.open("a", encoding="utf-8"), str(path), owned=True)
        if any(not _regular_file(each) and would_read(each, path) for each in inputs):
            raise P2PError(f"{path} would be read as input. Choose another --output-file.")
        for end in BESIDE:
            beside = Path(os.path.realpath(path) + end)
            _refuse_input(sources, beside, f"the {end} file beside {path}")
        return OrderedStore(path, count)
    except OSError as error:
        raise cannot_write(path, error) from None


def _refuse_stream(path: Path | None) -> None:
    # What cannot be looked at is refused when it is opened, with the reason.
    with suppress(OSError):
        if path is None or str(path) in _STDOUT_NAMES or _is_stream(path.expanduser()):
            raise P2PError(
                "--resume reads the earlier results: name their file with --output-file."
            )


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or a file that the shell opened for this process."""
    if str(path).startswith(("/dev/fd/", "/proc/self/fd/", "/dev/stderr")):
        return True
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


def _regular_file(file: int | str | Path | None) -> tuple[int, int] | None:
    """The device and inode, which all names of a file share."""
    if file is not None:
        with suppress(OSError):
            status = os.fstat(file) if isinstance(file, int) else Path(file).expanduser().stat()
            if stat.S_ISREG(status.st_mode):
                return status.st_dev, status.st_ino
    return None


def _refuse_input(sources: set[Any], output: int | Path, name: str) -> None:
    if _regular_file(output) in sources:
        raise P2PError(f"{name} is the prompt file. Choose another --output-file.")
