"""A whole pipeline on this machine: rank 0 in this process, and each other rank in a child."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from p2p.errors import P2PError
from p2p.machine import devices
from p2p.node import rank
from p2p.node.child import Assignment
from p2p.node.draft_model import find_drafter
from p2p.protocol import options
from p2p.protocol.messages import Abort
from p2p.protocol.recovery import Progress
from p2p.settings import Settings
from p2p.transport.channel import Channel

log = logging.getLogger(__name__)

_EXIT_WAIT_S = 5
_MOST_RESTARTS, _WITHIN_S = 3, 3600


@contextmanager
def lead_locally(
    build: Callable[[rank.Leader], rank.E], settings: Settings, stages: int
) -> Iterator[rank.E]:
    cores, workers = sorted(os.sched_getaffinity(0)), options.workers(settings.engine_options)
    shares = devices.share_out(stages, devices.visible_gpus(), cores, workers)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2p-")))
        # Variables left from a run between machines must not steer this one.
        together = dict.fromkeys(("iroh_peer_id", "iroh_seed", "key_file")) | {
            "world_size": stages,
            "rendezvous": folder,
            "iroh_relay": "off",
            "iroh_port": 0,
        }
        ranks = [settings.model_copy(update=together | {"rank": r}) for r in range(stages)]
        for each in ranks[1:]:
            rank.find_source(each, each.rank)
        find_drafter(settings, runs_here=True)
        children = [_Child(ranks[r], shares[r]) for r in range(1, stages)]
        for child in children:
            stack.enter_context(child.running())

        def watch(channel: Channel, progress: Progress) -> None:
            for child in children:
                threading.Thread(target=child.watch, args=(channel, progress), daemon=True).start()

        shares[0].take()
        with rank.lead_with(build, ranks[0], shares[0], watch) as engine:
            try:
                yield engine
            finally:
                for child in children:
                    child.is_wanted = False


class _Child:
    """The process of a rank above 0. Once the ring has run, it is started again if it ends."""

    def __init__(self, settings: Settings, share: devices.Share) -> None:
        self.is_wanted = True
        self._rank = settings.rank
        self._may_restart = settings.rejoin_timeout > 0
        self._assignment = Assignment(settings.model_dump(mode="json"), share, os.getpid())
        self._variables = dict(os.environ)  # before rank 0 sets its own
        self._start()

    def _start(self) -> None:
        # In a session of its own, Ctrl-C reaches it only as rank 0's word that the run is over.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "p2p.node.child"],
            env=self._variables,
            stdin=subprocess.PIPE,
            stdout=sys.stderr.fileno(),
            start_new_session=True,
        )
        assert self._process.stdin is not None
        with self._process.stdin:
            self._process.stdin.write(msgspec.json.encode(self._assignment))

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_WAIT_S)
        finally:
            self.is_wanted = False
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def watch(self, channel: Channel, progress: Progress) -> None:
        """The kernel ends a child with the thread that started it, so this one stays."""
        restarts: list[float] = []
        blamed_at = 0
        while (code := self._process.wait()) != 0 and self.is_wanted:
            reason = f"rank {self._rank} ended with exit code {code}."
            if code == -signal.SIGKILL:
                reason = (
                    f"rank {self._rank} was killed. If the machine ran out of memory, lower "
                    "--max-model-len or --max-num-seqs."
                )
            if progress.blamed_at > blamed_at:
                # Those were a request's fault, since the stage has also run steps that ended well.
                restarts, blamed_at = [], progress.blamed_at
            restarts = [at for at in restarts if time.monotonic() - at < _WITHIN_S]
            if not (channel.has_run and self._may_restart and len(restarts) < _MOST_RESTARTS):
                channel.fail(P2PError(reason))
                return
            if channel.is_linked:
                channel.lose(Abort(reason, "left", self._rank))
            log.info("starting rank %d again", self._rank)
            restarts.append(time.monotonic())
            self._start()
