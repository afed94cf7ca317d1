"""The replicas, and the queue of requests that wait for room on one."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from p2p.deploy.fleet import routing
from p2p.deploy.fleet.replica import Replica, Ticket


class Refused(Exception):
    """A request that the fleet itself answers, with an HTTP status and a message."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Pool:
    def __init__(self, requests_per_replica: int, max_queued: int) -> None:
        self.replicas: dict[str, Replica] = {}
        self.closed: str | None = None  # why no request is taken now
        self.models: list[dict[str, Any]] = []  # as the config or, later, a replica lists them
        self.waited_s = 0.0
        self.granted = 0
        self._room, self._max_queued = requests_per_replica, max_queued
        # A request that is tried again goes first.
        self._again: dict[Ticket, None] = {}
        self._new: dict[Ticket, None] = {}
        self._peak = self.open = 0

    @property
    def queued(self) -> int:
        return len(self._again) + len(self._new)

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.state == "ready"]

    def take_peak(self) -> int:
        """The most requests at once since the last call, so that short ones count as load."""
        peak, self._peak = self._peak, self.open
        return peak

    @contextmanager
    def ticket(self, marks: routing.Marks, tried: Collection[Replica]) -> Iterator[Ticket]:
        if self.closed:
            raise Refused(503, self.closed)
        if not tried and self.queued >= self._max_queued:
            raise Refused(503, f"the queue is full: {self.queued} requests wait for a replica.")
        ticket, queue = Ticket(marks, tried), self._again if tried else self._new
        queue[ticket] = None
        self.open += 1
        self._peak = max(self._peak, self.open)
        try:
            self.dispatch()
            yield ticket
        finally:
            self.open -= 1
            queue.pop(ticket, None)
            if ticket.replica:
                ticket.replica.tickets.discard(ticket)
                self.dispatch()

    def on_probed(self, replica: Replica) -> None:
        self.models = replica.models or self.models
        self.dispatch()

    def dispatch(self) -> None:
        if not self.queued:
            return
        takers = [r for r in self.replicas.values() if r.load < self._room and r.takes_requests]
        while takers and (queue := self._again or self._new):
            del queue[ticket := next(iter(queue))]
            if ticket.granted.done():  # its client has just hung up
                continue
            untried = [replica for replica in takers if replica not in ticket.tried]
            replica = ticket.replica = routing.choose(untried or takers, ticket.marks)
            replica.tickets.add(ticket)
            replica.prefixes.add(ticket.marks)
            if replica.load >= self._room:
                takers.remove(replica)
            self.granted += 1
            self.waited_s += time.monotonic() - ticket.queued_at
            ticket.granted.set_result(replica)

    def turn_away(self, message: str, queued_before: float = float("inf")) -> None:
        for queue in (self._again, self._new):
            for ticket in [each for each in queue if each.queued_at < queued_before]:
                del queue[ticket]
                if not ticket.granted.done():
                    ticket.granted.set_exception(Refused(503, message))
