"""A fleet from its start to its end."""

import asyncio
import logging
import os
import resource
import signal
import socket
import time

import aiohttp
import uvloop
from aiohttp import web

from p2p import files
from p2p.deploy.fleet import overview as status
from p2p.deploy.fleet.config import Config
from p2p.deploy.fleet.control import Control
from p2p.deploy.fleet.front import Front
from p2p.deploy.fleet.home import Home
from p2p.deploy.fleet.journal import Journal
from p2p.deploy.fleet.launchers import Launcher
from p2p.deploy.fleet.launchers.local import LocalLauncher
from p2p.deploy.fleet.launchers.slurm import SlurmLauncher
from p2p.deploy.fleet.pool import Pool
from p2p.deploy.fleet.relay import Relay
from p2p.deploy.fleet.replica import Replica
from p2p.errors import P2PError
from p2p.serve.connector import ProvingConnector
from p2p.serve.gate import Gate
from p2p.serve.listener import Listener
from p2p.serve.refusals import KEY_VARIABLE

log = logging.getLogger(__name__)

_STEP_S = 0.2
_SAVE_EVERY_S = 2
_LAST_REQUESTS_S = 20  # inside a job, SLURM kills the fleet 30 s after SIGTERM by default
_GIVE_UP_S = 180
_ECHO_S = 0.5  # `uv run` passes on a signal that its whole group also got
_CONNECT_S = 10


def run(config: Config, home: Home, listener: Listener, gate: Gate) -> None:
    """Until a signal. The caller holds the fleet's lock."""
    before = status.read(home.status_file)
    if (
        before
        and before.state != "stopped"
        and before.replicas
        and before.launcher != config.launcher
    ):
        raise P2PError(
            f"launcher is {config.launcher}, but this fleet was killed with {before.launcher} "
            f"replicas running. Start and stop it once with `launcher: {before.launcher}`."
        )
    launcher = (LocalLauncher if config.launcher == "local" else SlurmLauncher)(config, home)
    [key] = gate.keys or [home.derived_key()]
    os.environ[KEY_VARIABLE] = key  # for the replicas to inherit
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))

    async def serve() -> None:
        async with aiohttp.ClientSession(
            connector=ProvingConnector(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        ) as session:
            await _Fleet(config, home, launcher, session, before, gate).serve(listener)

    uvloop.run(serve())


class _Fleet:
    def __init__(
        self,
        config: Config,
        home: Home,
        launcher: Launcher,
        session: aiohttp.ClientSession,
        before: status.Status | None,
        gate: Gate,
    ) -> None:
        self._config, self._home, self._launcher, self._gate = config, home, launcher, gate
        self._pool = Pool(config.requests_per_replica, config.max_queued)
        self._relay, self._journal = Relay(self._pool, session), Journal(before)
        replicas_key = os.environ[KEY_VARIABLE]
        self._control = Control(
            config, home, launcher, self._pool, self._journal, session, replicas_key
        )
        self._url = ""
        self._charged_at = before.at if before else time.time()
        self._saved_at, self._saved_events = 0.0, 0
        self._signalled_at: float | None = None
        self._has_stopped = False

    async def serve(self, listener: Listener) -> None:
        control, self._url = self._control, f"http://{listener.reachable_place}"
        front = Front(self._config, self._gate, self._pool, self._relay, self._status)
        runner = web.AppRunner(
            front.app(),
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            shutdown_timeout=1,
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        await control.adopt()
        if not control.launched:  # otherwise they have held their devices since the last run
            self._charged_at = time.time()
        names = self._config.served_names
        for index, url in enumerate(self._config.replica_urls, 1):
            control.add(
                Replica(f"listed{index}", url=url, key="".join(self._gate.keys), must_serve=names)
            )
        try:
            await runner.setup()
            listening = listener.socket.dup()
            listener.hand_over()
            await web.SockSite(runner, listening, backlog=socket.SOMAXCONN).start()
            await self._step()
            log.info("the fleet %s is serving on %s/v1", self._home.name, self._url)
            while not control.is_ending:
                await asyncio.sleep(_STEP_S)
                await self._step()
        finally:
            await self._end()
            await runner.cleanup()

    def _on_signal(self) -> None:
        control, now = self._control, time.monotonic()
        if self._signalled_at is None:
            self._signalled_at, control.is_ending = now, True
            control.drain_timeout_s = min(control.drain_timeout_s, _LAST_REQUESTS_S)
            if self._pool.open:
                log.info(
                    "finishing the running requests, for %g s at most. Ctrl-C again stops now.",
                    control.drain_timeout_s,
                )
        elif now - self._signalled_at > _ECHO_S:
            control.drain_timeout_s = 0

    async def _end(self) -> None:
        control, began = self._control, time.monotonic()
        control.is_ending = True
        await self._step()
        while control.launched or (
            self._pool.open and time.monotonic() - began < control.drain_timeout_s
        ):
            if time.monotonic() - began > _GIVE_UP_S:
                left = "; ".join(each.job.where for each in control.launched if each.job)
                raise P2PError(f"these replicas have not ended: {left}. End them by hand.")
            await asyncio.sleep(_STEP_S)
            await self._step()
        for listed in self._pool.replicas.values():
            listed.cut()
        self._has_stopped = True
        self._pool.replicas.clear()
        await self._save()
        log.info("done")

    async def _step(self) -> None:
        control, devices = self._control, self._launcher.devices
        await control.step()
        now, placed = time.time(), sum(each.placed_at is not None for each in control.launched)
        passed_s, self._charged_at = max(0, now - self._charged_at), now
        self._journal.charge(passed_s, placed * devices, control.policy.max_replicas * devices)
        events = self._journal.counts.total()
        if abs(now - self._saved_at) >= _SAVE_EVERY_S or events != self._saved_events:
            self._saved_at, self._saved_events = now, events
            await self._save()

    async def _save(self) -> None:
        try:
            await asyncio.to_thread(files.write_record, self._home.status_file, self._status())
        except P2PError as error:
            log.warning("%s", error)

    def _status(self) -> status.Status:
        pool, journal, control, now = self._pool, self._journal, self._control, time.monotonic()
        state: status.State = "failing" if pool.closed else "serving"
        if control.is_ending:
            state = "stopped" if self._has_stopped else "stopping"
        return status.Status(
            name=self._home.name,
            model=self._config.model,
            launcher=self._config.launcher,
            fingerprint=self._config.fingerprint,
            url=self._url,
            at=self._charged_at,
            state=state,
            wanted=control.decision.replicas,
            max_replicas=control.policy.max_replicas,
            replicas=[replica.status(now) for replica in pool.replicas.values()],
            queued=pool.queued,
            crashes=journal.crashes,
            error=journal.error,
            next_start_in_s=max(0, journal.next_start_at - now),
            device_s=journal.device_s,
            always_on_device_s=journal.always_on_device_s,
            events=list(journal.events),
            event_counts=dict(journal.counts),
            outcomes=dict(self._relay.outcomes),
            retries=self._relay.retries,
            dispatched=pool.granted,
            waited_s=pool.waited_s,
        )
