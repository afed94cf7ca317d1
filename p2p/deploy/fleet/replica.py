"""One replica as the fleet sees it, and the probes that keep that up to date."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from p2p.data.escaping import printable
from p2p.deploy.fleet import routing
from p2p.deploy.fleet.launchers import Job
from p2p.deploy.fleet.overview import ReplicaState, ReplicaStatus
from p2p.deploy.fleet.routing import Prefixes
from p2p.protocol.status import RingStatus
from p2p.serve import proof
from p2p.serve.connector import Starting, Unproven

_PROBE_EVERY_S, _PROBE_GAP_S = 1.0, 0.1
_SILENT_S = 10
_KV_FULL = 0.9


class _Health(msgspec.Struct):
    reason: str = ""


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(eq=False)
class Replica:
    name: str
    job: Job | None = None  # None: it is listed in the config, and not ours to start or stop
    url: str | None = None
    key: str = field(default="", repr=False)
    identity: str = ""  # what it must prove, besides that it has the key
    must_serve: Sequence[str] = ()  # one of these models
    is_alive: Callable[[], bool] = lambda: True

    born_at: float = field(default_factory=time.monotonic)
    placed_at: float | None = None  # when it got its devices
    ready_at: float | None = None  # the first time
    healthy_at: float = 0  # the last time
    lost_at: float | None = None  # when it lost its port or refused the key: it cannot come back
    draining_since: float | None = None
    is_stopping: bool = False
    lifetime_s: int = 0  # its job's time limit

    is_healthy: bool = False
    trouble: str = ""
    kv_use: float = 0
    is_full: bool = False
    models: list[dict[str, Any]] = field(default_factory=list)
    tickets: set["Ticket"] = field(default_factory=set)
    prefixes: Prefixes = field(default_factory=Prefixes)
    _is_doubted: bool = False
    _probe_now: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def load(self) -> int:
        return len(self.tickets)

    @property
    def left_s(self) -> float:
        return self.job.left_s if self.job and self.job.left_s is not None else float("inf")

    @property
    def state(self) -> ReplicaState:
        if self.is_stopping:
            return "stopping"
        if self.draining_since is not None:
            return "draining"
        if self.is_healthy:
            return "ready"
        if self.job and self.job.waits_for is not None:
            return "queued"
        return "starting" if self.job and self.ready_at is None else "broken"

    @property
    def takes_requests(self) -> bool:
        return self.state == "ready" and not self._is_doubted and self.is_alive()

    @property
    def headers(self) -> dict[str, str]:
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return key | ({proof.SERVER: self.identity} if self.identity else {})

    def doubt(self) -> None:
        """A request has failed there. It gets no more until a later probe has passed."""
        self._is_doubted = True
        self._probe_now.set()

    def cut(self, begun_too: bool = True) -> None:
        """Gives up its requests: each is tried again, or ends with an error if it has begun."""
        for ticket in self.tickets:
            if begun_too or not ticket.has_begun:
                ticket.cut()

    def status(self, now: float) -> ReplicaStatus:
        where = self.job.where if self.job else self.url or ""
        note = (self.job and self.job.waits_for) or self.trouble
        age_s = now - self.born_at
        return ReplicaStatus(self.name, self.state, where, self.load, self.kv_use, age_s, note)

    async def watch(
        self, session: aiohttp.ClientSession, on_probed: Callable[["Replica"], None]
    ) -> None:
        while self.lost_at is None and not self.is_stopping:
            self._probe_now.clear()
            was_healthy = self.is_healthy
            self.is_healthy = bool(self.url) and await self._probe(session)
            self._is_doubted = self._probe_now.is_set()
            if self.is_healthy:
                self.healthy_at, self.trouble = time.monotonic(), ""
                self.ready_at = self.ready_at or self.healthy_at
            elif was_healthy:
                self.prefixes, self.models = Prefixes(), []  # a ring that forms again has no cache
            on_probed(self)
            await asyncio.sleep(_PROBE_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_EVERY_S / (1 if self.is_healthy else 4)):
                    await self._probe_now.wait()

    async def _probe(self, session: aiohttp.ClientSession) -> bool:
        async def get(path: str) -> tuple[int, bytes]:
            if not self.is_alive():
                raise ProcessLookupError
            url = f"{self.url}{path}"
            async with session.get(url, headers=self.headers, allow_redirects=False) as answer:
                return answer.status, await answer.read()

        try:
            async with asyncio.timeout(_SILENT_S):
                code, body = await get("/health")
                if code != 200:
                    self.trouble = printable(_decoded(body, _Health, _Health()).reason[:300])
                    return False
                if not self.models:
                    code, body = await get("/v1/models")
                    self.models = _decoded(body, _Models, _Models([])).data
                if code != 401:
                    code, body = await get("/ring/status")
        except ProcessLookupError:
            return False
        except TimeoutError:
            self.trouble = f"it has not answered for {_SILENT_S} s"
            return False
        except Unproven as error:
            self.trouble = str(error)
            if not isinstance(error, Starting):
                self._give_up()
            return False
        except (aiohttp.ClientError, OSError) as error:
            self.trouble = f"cannot reach {self.url}"
            # A server never opens its port again, so whatever answers there later is not it.
            if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
                self._give_up()
            return False
        if code == 401:
            self.trouble = "it refuses the fleet's key"
            self._give_up()
            return False
        served = [each.get("id") for each in self.models]
        if self.must_serve and not any(name in served for name in self.must_serve):
            self.models = []
            self.trouble = printable(f"it serves {str(served)[:200]}, not {self.must_serve[0]!r}")
            return False
        if ring := _decoded(body, RingStatus, None):
            shares = [s.kv_used_bytes / s.kv_bytes for s in ring.stages if s.kv_bytes]
            self.kv_use = max(shares, default=0)
            self.is_full = self.kv_use >= _KV_FULL and ring.waiting > 0
        return True

    def _give_up(self) -> None:
        if self.job:
            self.lost_at = time.monotonic()


def _decoded(body: bytes, kind: type, otherwise: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError):
        return otherwise


class Ticket:
    """One try of one request: first a place in the queue, and then on a replica."""

    def __init__(self, marks: routing.Marks, tried: Collection[Replica]) -> None:
        self.marks, self.tried = marks, tried
        self.queued_at = time.monotonic()
        self.granted: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        self.replica: Replica | None = None
        self.has_begun = False  # the client has some of the answer
        self.cutoff: asyncio.Timeout | None = None  # around the call to the replica

    def cut(self) -> None:
        """Ends the call as if the replica had died."""
        if self.cutoff and not self.cutoff.expired():
            self.cutoff.reschedule(0)
