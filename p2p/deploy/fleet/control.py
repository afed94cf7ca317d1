"""Brings the replicas in line with what the scaling function decides."""

import asyncio
import dataclasses
import logging
import time

import aiohttp

from p2p.deploy.cluster import replica as command
from p2p.deploy.cluster.resources import seconds
from p2p.deploy.fleet import scaling
from p2p.deploy.fleet.config import Config
from p2p.deploy.fleet.fingerprint import fingerprint
from p2p.deploy.fleet.home import Home
from p2p.deploy.fleet.journal import Journal
from p2p.deploy.fleet.launchers import Job, Launcher
from p2p.deploy.fleet.pool import Pool
from p2p.deploy.fleet.replica import Replica
from p2p.errors import P2PError
from p2p.serve import proof, refusals

log = logging.getLogger(__name__)

_LAST_WORDS_S = 6  # from a port's closing, for the replica to log why and end by itself
_STEADY_S = 60  # a new replica that has served for this long ends a run of crashes
_CRASHES_TO_REFUSE = 3
_LEAD_S, _LAST_CALL_S = 900, 60
_IDLE_LOOK_S = 60


class Control:
    def __init__(
        self,
        config: Config,
        home: Home,
        launcher: Launcher,
        pool: Pool,
        journal: Journal,
        session: aiohttp.ClientSession,
        key: str,
    ) -> None:
        self._config, self._home, self._launcher = config, home, launcher
        self._pool, self._journal, self._session, self._key = pool, journal, session, key
        most = min(config.max_replicas, launcher.most)
        self.policy = dataclasses.replace(config.policy, max_replicas=most)
        self.decision = scaling.Decision(0)
        self.drain_timeout_s = config.drain_timeout_s
        self.is_ending = False
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._looked_at = 0.0
        self._served_at = self._hoped_at = time.monotonic()

    @property
    def launched(self) -> list[Replica]:
        return [replica for replica in self._pool.replicas.values() if replica.job]

    def add(self, replica: Replica) -> None:
        self._pool.replicas[replica.name] = replica
        watch = replica.watch(self._session, self._pool.on_probed)
        self._watches[replica.name] = asyncio.create_task(watch)

    async def adopt(self) -> None:
        """Unlike a later look, this one must succeed: the replicas of a killed run may be there."""
        await self._look()
        self.decision = scaling.Decision(sum(not each.is_stopping for each in self.launched))

    async def step(self) -> None:
        pause_s = self._launcher.look_every_s if self.launched else _IDLE_LOOK_S
        if time.monotonic() - self._looked_at >= min(pause_s, 1 if self.is_ending else pause_s):
            try:
                await self._look()
            except P2PError as error:
                log.warning("cannot see the replicas, and will try again: %s", error)
        now = time.monotonic()
        for replica in list(self._pool.replicas.values()):
            self._tend(replica, now)
        self._hold(now)
        await self._scale(now)

    async def _look(self) -> None:
        self._looked_at = time.monotonic()
        jobs = await asyncio.to_thread(self._launcher.look)
        for name in jobs.keys() - self._pool.replicas.keys():
            replica = self._add_launched(name, jobs[name])
            now = await asyncio.to_thread(fingerprint, self._config)
            if self._home.fingerprint(name) == now and not jobs[name].is_ending:
                self._journal.note("adopt", f"adopted {name} ({jobs[name].where})")
            else:
                self._stop(replica, "it is ending, or has an earlier model, release or settings")
        for replica in self.launched:
            job = jobs.get(replica.name)
            if (job is None or job.is_ending) and not replica.is_stopping:
                self._crash(replica, await asyncio.to_thread(self._launcher.ending, replica.name))
            if job is None:
                replica.cut()
                self._watches.pop(replica.name).cancel()
                del self._pool.replicas[replica.name]
                continue
            replica.job = job
            if job.waits_for is None:
                replica.placed_at = replica.placed_at or time.monotonic()
                replica.url = replica.url or command.url(self._home.folder(replica.name))
                limit_s = seconds(self._config.time_limit) or 0
                replica.lifetime_s = max(replica.lifetime_s, job.left_s or 0, limit_s)
            if replica.is_stopping:
                await asyncio.to_thread(self._launcher.stop, replica.name)

    def _add_launched(self, name: str, job: Job) -> Replica:
        replica = Replica(name, job, key=self._key, is_alive=lambda: self._launcher.is_alive(name))
        replica.identity = proof.identity(self._home.folder(name))
        self.add(replica)
        return replica

    def _tend(self, replica: Replica, now: float) -> None:
        config, state = self._config, replica.state
        self._journal.note_state(replica)
        if state == "stopping":
            return replica.cut()
        if not replica.is_healthy:
            # Streams may go on once its ring forms again. The others need not wait for that.
            is_hopeless = now - replica.healthy_at > config.broken_timeout_s
            if is_hopeless or self._pool.ready:
                replica.cut(begun_too=is_hopeless)
        elif replica.ready_at and now - replica.ready_at > _STEADY_S:
            self._journal.note_steady(replica.born_at)
        if not replica.job:
            return
        if replica.lost_at and now - replica.lost_at > _LAST_WORDS_S:
            self._crash(replica, replica.trouble)
        elif state == "starting" and now - (replica.placed_at or now) > config.start_timeout_s:
            self._crash(replica, f"it was not ready within start_timeout_s. {replica.trouble}")
        elif state == "broken" and now - replica.healthy_at > config.broken_timeout_s:
            self._crash(replica, f"it did not recover within broken_timeout_s. {replica.trouble}")
        elif replica.draining_since is not None:
            if not replica.load:
                self._stop(replica, "it has no requests")
            elif now - replica.draining_since > self.drain_timeout_s:
                self._stop(replica, f"its time to drain is over, with {replica.load} requests open")

    def _hold(self, now: float) -> None:
        pool, journal, limit_s = self._pool, self._journal, self._config.hold_timeout_s
        has_hope = any(r.state in ("queued", "starting", "ready") for r in pool.replicas.values())
        is_failing = journal.crashes >= _CRASHES_TO_REFUSE and journal.next_start_at > now
        broken = [r for r in pool.replicas.values() if r.state == "broken" and r.ready_at]
        if has_hope or not broken:
            self._hoped_at = now
        pool.closed = None
        if self.is_ending:
            pool.closed = "the fleet is stopping."
        elif is_failing and not has_hope:
            pool.closed = f"{journal.crashes} replicas in a row have crashed. {journal.error}"
        if pool.closed:
            pool.turn_away(pool.closed)
        elif pool.ready:
            self._served_at = now
        elif now - self._hoped_at > refusals.BROKEN_WAIT_S:
            message = f"no replica is ready. {broken[0].name} is broken: {broken[0].trouble}"
            pool.turn_away(message, queued_before=now - min(limit_s, refusals.BROKEN_WAIT_S))
        elif now - self._served_at > limit_s:
            message = f"no replica was ready within {limit_s:g} s (hold_timeout_s). {journal.error}"
            pool.turn_away(message.strip(), queued_before=now - limit_s)

    async def _scale(self, now: float) -> None:
        pool = self._pool
        active = [r for r in self.launched if r.state not in ("draining", "stopping")]
        expiring = [r for r in active if r.left_s <= self._lead_s(r) and r.ready_at]
        current = [r for r in active if r not in expiring]
        starting = sum(r.state != "ready" for r in current)
        load = scaling.Load(
            requests=pool.take_peak(),
            kv_use=sum(replica.kv_use for replica in pool.ready),
            starting=starting,
            listed=sum(replica.job is None for replica in pool.ready),
        )
        self.decision = scaling.decide(self.policy, self.decision, load, now)
        if self.is_ending:
            self.decision = scaling.Decision(0)
        wanted = self.decision.replicas

        current.sort(key=lambda r: (r.state == "ready", r.load, -r.born_at), reverse=True)
        for replica in current[wanted:]:
            self._drain(replica, "the fleet is stopping" if self.is_ending else "the load is lower")
        # One near its time limit serves until a successor does, or until answers might be cut.
        expiring.sort(key=lambda r: r.left_s, reverse=True)
        for index, replica in enumerate(expiring):
            is_replaced = index >= wanted - (len(current) - starting)
            if is_replaced or replica.left_s <= min(_LAST_CALL_S, self._lead_s(replica) / 4):
                self._drain(replica, "its time limit is near")
        if len(current) < wanted:
            await self._grow(now, is_successor=bool(expiring), is_one_starting=starting > 0)

    def _lead_s(self, replica: Replica) -> float:
        if given := self._config.successor_lead_s:
            return min(given, 0.95 * replica.lifetime_s)
        return min(_LEAD_S, replica.lifetime_s / 2)

    async def _grow(self, now: float, is_successor: bool, is_one_starting: bool) -> None:
        """By one replica, so that a slow sbatch does not hold up the rest of a step for long."""
        journal = self._journal
        for replica in self.launched:
            is_fit = replica.is_healthy and replica.left_s > self._lead_s(replica)
            if replica.state == "draining" and is_fit:
                replica.draining_since = None
                journal.note("resume", f"{replica.name} takes requests again")
                return self._pool.dispatch()
        is_backing_off = now < journal.next_start_at or (journal.crashes > 1 and is_one_starting)
        if is_backing_off or len(self.launched) >= self._launcher.most:
            return
        name = "a replica"
        try:
            made_of = await asyncio.to_thread(fingerprint, self._config)
            name = await asyncio.to_thread(self._home.add_replica, made_of, [*self._pool.replicas])
            job = await asyncio.to_thread(self._launcher.start, name)
        except P2PError as error:
            journal.note_crash(f"{name} could not be started: {error}")
            self._looked_at -= _IDLE_LOOK_S  # an sbatch that failed may still have made a job
        else:
            self._add_launched(name, job)
            why = "to succeed one near its time limit" if is_successor else "for the load"
            journal.note(
                "successor" if is_successor else "start", f"started {name} {why} ({job.where})"
            )

    def _drain(self, replica: Replica, why: str) -> None:
        replica.draining_since = time.monotonic()
        self._journal.note("drain", f"draining {replica.name}: {why}")

    def _stop(self, replica: Replica, why: str) -> None:
        replica.is_stopping = True
        self._looked_at -= _IDLE_LOOK_S
        self._journal.note("stop", f"stopping {replica.name}: {why}")

    def _crash(self, replica: Replica, how: str) -> None:
        replica.is_stopping = True
        said = self._home.last_error(replica.name)
        text = f"{replica.name} failed: {how.strip().rstrip('.')}."
        self._journal.note_crash(
            f"{text} {said}".strip() + f" Its log: {self._home.log(replica.name)}"
        )
