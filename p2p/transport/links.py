"""A node's endpoint and links live on a thread of their own. This is that thread."""

import asyncio
import atexit
import concurrent.futures
import threading
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import uvloop

from p2p.machine.priority import wake_promptly
from p2p.transport.endpoint import Endpoint
from p2p.transport.options import LinkError

CLOSE_S = 10
_TOO_LATE = "the links were closed before the stages had met."

T = TypeVar("T")


class Links(ABC):
    """Callbacks run on `loop`, and never after `close`."""

    def __init__(self) -> None:
        self._endpoint: Endpoint | None = None
        self._held = ExitStack()
        self._closing = threading.Lock()
        self._closed = False
        self.loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="p2p-link", daemon=True)
        self._thread.start()
        # iroh's thread would abort the process if it called into a Python that is shutting down.
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deliver what is queued, waiting CLOSE_S at most, then hang up."""
        with self._closing:
            first, self._closed = not self._closed, True
            if first:
                atexit.unregister(self.close)
                asyncio.run_coroutine_threadsafe(self._shut_down(), self.loop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @abstractmethod
    async def _hang_up(self) -> None:
        """Close every link, and let go of all that would keep the UDP port bound."""

    def _submit(self, job: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """A run may end at any time, and then the job fails with LinkError."""

        async def until_closed() -> T:
            try:
                return await job
            except asyncio.CancelledError:
                raise LinkError(_TOO_LATE) from None

        with self._closing:
            if self._closed:
                job.close()
                raise LinkError(_TOO_LATE)
            return asyncio.run_coroutine_threadsafe(until_closed(), self.loop)

    def _run_loop(self) -> None:
        wake_promptly()  # iroh's thread starts from this one, and inherits it
        with self._held:
            self.loop.run_forever()
            self.loop.close()

    async def _shut_down(self) -> None:
        try:
            await self._hang_up()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            if self._endpoint:
                await self._endpoint.close()
        finally:
            self._endpoint = None
            self.loop.call_soon(self.loop.stop)
