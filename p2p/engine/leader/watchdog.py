"""A thread on every rank that notices frozen compute, and tells rank 0 how the stage is doing."""

import socket
import threading
from collections.abc import Callable
from typing import Self

import msgspec

from p2p.errors import P2PError
from p2p.node.process import Reaper
from p2p.protocol.messages import MAX_NAME_CHARS, Abort, Report
from p2p.protocol.recovery import Progress, Stall
from p2p.settings import Settings
from p2p.transport.channel import Channel

TICK_S = 0.5


class Watchdog:
    def __init__(self, channel: Channel, settings: Settings, reaper: Reaper) -> None:
        self.progress = Progress()
        self.describe: Callable[[], Report] = lambda: Report("", "", 0, 0, 0)
        self._channel, self._settings, self._reaper = channel, settings, reaper
        self._own, self._others = Stall(), [Stall() for _ in range(channel.stages)]
        self._host = socket.gethostname()[:MAX_NAME_CHARS]
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="p2p-watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()

    def _run(self) -> None:
        while not self._stopping.wait(TICK_S):
            self._check_own_work()
            self._report()
            if self._channel.rank == 0:
                self._check_reports()

    def _check_own_work(self) -> None:
        progress, settings = self.progress, self._settings
        still_s = self._own.tick(progress.ended, progress.begun > progress.ended, TICK_S)
        if progress.is_loading:
            task, flag, limit_s = "loading or compiling", "--load-timeout", settings.load_timeout
        else:
            task, flag, limit_s = "a step", "--step-timeout", settings.step_timeout
        if still_s > limit_s:
            reason = (
                f"rank {self._channel.rank} is stuck: {task} has taken over {limit_s:g} s. "
                f"Its device may have hung. If it is only slow, raise {flag}."
            )
            self._channel.fail(P2PError(reason))
            self._reaper.arm(reason)  # A channel whose run has ended takes no failure.

    def _report(self) -> None:
        channel = self._channel
        report = msgspec.structs.replace(self.describe(), host=self._host)
        if (link := channel.link_to_next()) is not None:
            report.direct, report.rtt_s = link.direct, link.rtt_s
            report.bytes_per_s = min(int(link.bytes_per_s or 0), 2**59)
        channel.report(report)

    def _check_reports(self) -> None:
        """A stage that froze while holding Python's lock cannot notice, and stays linked."""
        channel, settings = self._channel, self._settings
        silent_s = max(settings.step_timeout, settings.silence_timeout) + 2
        is_running = channel.has_run and channel.loss is None
        for rank in range(1, channel.stages):
            if self._others[rank].tick(channel.reports_heard[rank], is_running, TICK_S) > silent_s:
                reason = (
                    f"rank {rank} is stuck: its link is up, but it has not run for {silent_s:g} s. "
                    "End it and start it again."
                )
                channel.lose(Abort(reason, "left", rank))
