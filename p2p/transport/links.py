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

CLOSE_S = 10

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
        with self._closing:
            if self._closed:
                job.close()
                raise concurrent.futures.CancelledError
            return asyncio.run_coroutine_threadsafe(job, self.loop)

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
