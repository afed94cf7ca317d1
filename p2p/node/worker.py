"""The node's end of one worker: fetches its weights, starts it, and notices when it fails."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from p2p.errors import P2PError
from p2p.node import pipe
from p2p.node.fork_server import ForkServer
from p2p.protocol import messages
from p2p.protocol.messages import Abort, Assignment, Call, Done, Drafted, Report
from p2p.settings import Settings


class Worker:
    """Lives on the node's event loop. `on_end` comes once at most, and not after `stop`."""

    def __init__(
        self,
        settings: Settings,
        number: int,
        prepare: Callable[[], Assignment],
        forks: ForkServer,
        on_frame: Callable[[memoryview], None],
        on_end: Callable[[Abort], None],
        on_assigned: Callable[[Assignment], None] = lambda _: None,
    ) -> None:
        """Its `number` is its stage's, unless it is a pool's. `prepare` runs on another thread."""
        self.report = Report()
        self.is_unused = True
        self._settings, self._stage, self._forks = settings, number, forks
        self._on_assigned, self._on_frame, self._on_end = on_assigned, on_frame, on_end
        self._loop = asyncio.get_running_loop()
        self._pipe: pipe.NodePipe | None = None
        self._early: list[tuple[memoryview, float]] = []  # came before the weights did
        # The worker answers each frame with one. These say, for each that it owes, if it is a call.
        self._owed: deque[bool] = deque()
        self._still_s = 0.0
        self._is_running = self._is_over = False

        fetched: Future[Assignment] = Future()
        self._then(fetched, self._start)
        threading.Thread(target=_fetch, args=(prepare, fetched), daemon=True).start()

    @property
    def is_loading(self) -> bool:
        return bool(self._early or (self._owed and self._owed[0]))

    def give(self, frame: memoryview, arrived_at: float) -> None:
        self.is_unused = False
        if self._pipe is None:
            self._early.append((frame, arrived_at))
        else:
            self._owed.append(messages.header_of(frame).kind is Call)
            self._pipe.send([frame], arrived_at)

    def tick(self, seconds: float) -> None:
        """Time is counted in ticks, so that a machine's sleep does not count."""
        self._still_s = self._still_s + seconds if self._owed and self._is_running else 0.0
        if self._owed and (reason := stuck(self._settings, self._owed[0], self._still_s)):
            self._end(Abort(reason, "failed", self._stage))

    def stop(self) -> Future[str] | None:
        """Gives how it ended, if it had a process."""
        self._is_over = True
        return self._kill()

    def _kill(self) -> Future[str] | None:
        if self._pipe is None:
            return None
        self._pipe.close()
        self._pipe, self._is_running = None, False
        return self._forks.stop(self._stage)

    def _start(self, assignment: Assignment) -> None:
        ours, theirs = pipe.pair()
        self._pipe = pipe.NodePipe(ours, self._hear, self._died)
        self._pipe.send(messages.encode(assignment))
        while self._early:
            self.give(*self._early.pop(0))
        started = self._forks.start(self._stage, theirs)
        self._then(started, lambda _: setattr(self, "_is_running", True))
        self._on_assigned(assignment)

    def _hear(self, frame: memoryview) -> None:
        kind = messages.header_of(frame).kind
        if kind is Report:
            self.report = messages.decode(frame)
        elif kind is Abort:
            self._end(messages.decode(frame))
        elif kind is Drafted:
            self._on_frame(frame)
        else:
            self._owed.popleft()
            self._still_s = 0.0
            if kind is not Done:
                self._on_frame(frame)

    def _died(self) -> None:
        if ended := self._kill():
            self._then(ended, lambda how: self._end(Abort(how, "failed", self._stage)))

    def _end(self, abort: Abort) -> None:
        if not self._is_over:
            self.stop()
            self._on_end(abort)

    def _then(self, future: Future[Any], use: Callable[[Any], None]) -> None:
        def on_the_loop() -> None:
            if error := future.exception():
                self._end(messages.farewell(self._stage, error))
            elif not self._is_over:
                use(future.result())

        def hand_over(_: object) -> None:
            with suppress(RuntimeError):  # The node has ended.
                self._loop.call_soon_threadsafe(on_the_loop)

        future.add_done_callback(hand_over)


def _fetch(prepare: Callable[[], Assignment], fetched: Future[Assignment]) -> None:
    try:
        fetched.set_result(prepare())
    except Exception as error:
        fetched.set_exception(error if isinstance(error, P2PError) else P2PError(repr(error)))


def stuck(settings: Settings, is_loading: bool, still_s: float) -> str | None:
    """Why a stage counts as frozen, if one piece of work has taken too long."""
    task, flag, limit_s = "a step", "--step-timeout", settings.step_timeout
    if is_loading:
        task, flag, limit_s = "loading or compiling", "--load-timeout", settings.load_timeout
    if still_s <= limit_s:
        return None
    return (
        f"rank {settings.rank} is stuck: {task} has taken over {limit_s:g} s. "
        f"Its device may have hung. If it is only slow, raise {flag}."
    )
