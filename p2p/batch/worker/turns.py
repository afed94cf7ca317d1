"""A row whose function asks the model itself, as often as it likes."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from p2p.batch.worker import tokens
from p2p.data.escaping import printable
from p2p.data.function import UserFunction
from p2p.data.results.responses import Counts, Result, failure
from p2p.data.rows import Row
from p2p.data.values import BadValue, leaves, show
from p2p.errors import P2PError

MAX_TURNS = 1000

# From what the function asks (its input, a system message, request values) to a path and a body.
Maker = Callable[[Any, Any, dict[str, Any]], tuple[str, dict[str, Any]]]
# Sends a row's request, with the number of its turn. None after a signal.
Send = Callable[[Row, int], Awaitable[Result | None]]


@dataclass(frozen=True)
class Answer:
    """What `ask` returns. It speaks for one choice, at first the first."""

    response: dict[str, Any]
    index: int = 0

    @property
    def choices(self) -> list["Answer"]:
        return [Answer(self.response, index) for index in range(len(self.response["choices"]))]

    @property
    def text(self) -> str:
        return tokens.split(self._choice)[1]

    @property
    def reasoning(self) -> str:
        return tokens.split(self._choice)[0]

    @property
    def finish_reason(self) -> str | None:
        return self._choice.get("finish_reason")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return (self._choice.get("message") or {}).get("tool_calls") or []

    @property
    def message(self) -> dict[str, Any]:
        """To add to a chat that goes on."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **calls}

    @property
    def embedding(self) -> list[float]:
        return self.response["data"][0]["embedding"]

    @property
    def _choice(self) -> dict[str, Any]:
        return self.response["choices"][self.index]


class Unanswered(Exception):
    """The server refused a request, or failed at it on every try."""

    def __init__(self, result: Result) -> None:
        error = result.error or {}
        super().__init__(error["message"])
        self.result, self.status_code = result, error["status_code"]


class _Halted(BaseException):
    """Not an Exception, which the function may well catch to try again."""


class Conversation:
    def __init__(self, row: Row, function: UserFunction, make: Maker, send: Send) -> None:
        self._row, self._function, self._make, self._send = row, function, make, send
        self._turns: list[dict[str, Any]] = []
        self._counts, self._asked = Counts(), 0
        self._is_halted, self._is_over = False, False
        self._fault: P2PError | None = None

    async def result(self) -> Result | None:
        """None after a signal. Whatever the function then makes of it, the row stays unfinished."""
        row = self._row
        try:
            result = await self._returned()
        except Unanswered as error:
            result = error.result
        except BadValue as problem:
            result = failure(row.index, row.id, "invalid_row", printable(f"{row.place}: {problem}"))
        finally:
            self._is_over = True
        if self._fault:
            raise self._fault
        result.turns = self._turns
        return None if self._is_halted else result

    async def _returned(self) -> Result:
        row, name = self._row, self._function.name
        # In a task of its own, so that it cannot keep the worker from cancelling the row.
        task = asyncio.create_task(self._outcome())
        try:
            output = await asyncio.shield(task)
        finally:
            task.cancel()
        while isinstance(output, BaseExceptionGroup):  # from a TaskGroup
            output = output.exceptions[0]
        if isinstance(output, BaseException):
            raise output if isinstance(output, Unanswered) else self._function.raised(output)
        if not isinstance(output, dict):
            raise BadValue(f"{name} must return a dict, not {show(output)}.")
        try:
            deque(leaves(output := _as_json(output)), maxlen=0)  # It refuses what is too deep.
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise BadValue(f"what {name} returned cannot be written as JSON ({error}).") from None
        last = self._turns[-1]["response"] if self._turns else {"choices": []}
        return Result(row.index, row.id, last, None, self._counts, output=output)

    async def _outcome(self) -> Any:
        try:
            return await self._function.converse(self._row.given or {}, self._ask)
        except BaseException as error:
            return error

    async def _ask(self, given: Any, /, *, system: Any = None, **values: Any) -> Answer:
        await asyncio.sleep(0)  # A function that catches everything must not hold up the others.
        if self._is_halted or self._is_over:
            raise _Halted
        if (turn := self._asked) == MAX_TURNS:
            raise _Halted(f"a row may ask {MAX_TURNS:,} times")
        self._asked += 1
        path, body = self._make(given, system, values)
        # Copies, since the function goes on to change its messages, and perhaps the response.
        asking = msgspec.structs.replace(self._row, path=path, body=_as_json(body))
        try:
            result = await self._send(asking, turn)
        except P2PError as fault:
            result, self._fault = None, fault
        if result is None:
            self._is_halted = True
            raise _Halted
        if result.response is None:
            raise Unanswered(result)
        self._turns.append({"request": asking.body, "response": result.response})
        total, counts = self._counts, result.counts
        total.prompt_tokens += counts.prompt_tokens
        total.completion_tokens += counts.completion_tokens
        total.answer_tokens += counts.answer_tokens
        total.estimated |= counts.estimated
        total.cut_off |= counts.cut_off
        return Answer(_as_json(result.response))


def _as_json(value: Any) -> Any:
    return msgspec.json.decode(_encode(value))


def _plain(value: Any) -> Any:
    """A reward is often one of NumPy's numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
