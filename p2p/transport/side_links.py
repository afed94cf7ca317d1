"""Questions and answers between members, on links of their own so that no step waits for them."""

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from p2p.transport.link import Link, OnFrame, OnLost
from p2p.transport.options import LinkError

MAX_OPEN_QUESTIONS = 64  # of one member
_MAX_QUEUED_BYTES = 256 * 2**20
_IDLE_S = 5
_READERS = 8

Answer = concurrent.futures.Future[tuple[memoryview, bool]]  # and whether its path was direct


@dataclass
class _Asking:
    link: Link | None = None
    unsent: list[bytes] = field(default_factory=list)
    answers: deque[Answer] = field(default_factory=deque)
    task: asyncio.Task[None] | None = None
    is_idle: bool = False


class SideLinks:
    """A link opens at the first question, and closes when there are no more. Answers keep order."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        open_link: Callable[[str, OnFrame, OnLost], Awaitable[Link]],
        answer: Callable[[bytes], bytes],
    ) -> None:
        """`answer` runs on other threads."""
        self._loop, self._open_link, self._answer = loop, open_link, answer
        self._asking: dict[str, _Asking] = {}
        self._serving: dict[str, Link] = {}
        self._readers = concurrent.futures.ThreadPoolExecutor(_READERS, "p2p-answers")
        self._closing: set[asyncio.Task[None]] = set()

    def ask(self, node: str, question: bytes) -> Answer:
        """From any thread. The answer fails with LinkError."""
        answer = Answer()
        try:
            self._loop.call_soon_threadsafe(self._ask, node, question, answer)
        except RuntimeError:
            answer.set_exception(LinkError("this node has ended"))
        return answer

    def serve(self, caller: str, make_link: Callable[[OnFrame, OnLost], Link]) -> None:
        owed: deque[asyncio.Future[bytes]] = deque()

        def on_question(frame: memoryview) -> None:
            if len(owed) > MAX_OPEN_QUESTIONS or link.status().queued_bytes > _MAX_QUEUED_BYTES:
                raise LinkError("it asks for too much at once")
            owed.append(self._loop.run_in_executor(self._readers, self._answer, bytes(frame)))
            owed[-1].add_done_callback(on_answered)

        def on_answered(_: object) -> None:
            while owed and owed[0].done():
                link.send([owed.popleft().result()])

        def on_lost(_: str) -> None:
            if self._serving.get(caller) is link:
                del self._serving[caller]

        self._close(self._serving.get(caller))
        link = self._serving[caller] = make_link(on_question, on_lost)

    def drop(self, node: str) -> None:
        self._close(self._serving.pop(node, None))
        if asking := self._asking.get(node):
            self._end(node, asking, "has left the pool")

    async def close(self) -> None:
        for node in [*self._asking, *self._serving]:
            self.drop(node)
        await asyncio.gather(*self._closing)

    def _ask(self, node: str, question: bytes, answer: Answer) -> None:
        if (asking := self._asking.get(node)) is None:
            asking = self._asking[node] = _Asking()
            asking.task = asyncio.create_task(self._keep(node, asking))
        asking.answers.append(answer)
        asking.is_idle = False
        if asking.link:
            asking.link.send([question])
        else:
            asking.unsent.append(question)

    async def _keep(self, node: str, asking: _Asking) -> None:
        def on_answer(frame: memoryview) -> None:
            assert asking.link is not None
            asking.answers.popleft().set_result((frame, asking.link.status().direct))

        with suppress(TimeoutError):
            asking.link = await self._open_link(
                node, on_answer, lambda reason: self._end(node, asking, reason)
            )
            for question in asking.unsent:
                asking.link.send([question])
            while not asking.is_idle:
                asking.is_idle = not asking.answers
                await asyncio.sleep(_IDLE_S)
        self._end(node, asking, "cannot be reached")

    def _end(self, node: str, asking: _Asking, reason: str) -> None:
        if self._asking.get(node) is asking and asking.task:
            del self._asking[node]
            asking.task.cancel()
            self._close(asking.link)
            while asking.answers:
                asking.answers.popleft().set_exception(LinkError(f"it {reason}"))

    def _close(self, link: Link | None) -> None:
        if link is not None:
            self._closing.add(task := asyncio.create_task(link.close(0.5)))
            task.add_done_callback(self._closing.discard)
