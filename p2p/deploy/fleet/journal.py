"""What has happened to a fleet's replicas: events, crashes in a row, and device time."""

import logging
import time
from collections import Counter, deque
from weakref import WeakKeyDictionary

from p2p.deploy.fleet.overview import Event, EventKind, Status
from p2p.deploy.fleet.replica import Replica
from p2p.deploy.fleet.scaling import backoff_s

log = logging.getLogger(__name__)

_EVENTS_KEPT = 12


class Journal:
    def __init__(self, before: Status | None) -> None:
        self.events = deque(before.events if before else (), _EVENTS_KEPT)
        self.counts: Counter[EventKind] = Counter()
        self.device_s = before.device_s if before else 0.0
        self.always_on_device_s = before.always_on_device_s if before else 0.0
        self.crashes, self.error = 0, ""
        self.next_start_at = self._crashed_at = 0.0
        self._said: WeakKeyDictionary[Replica, str] = WeakKeyDictionary()

    def note(self, kind: EventKind, text: str) -> None:
        self.counts[kind] += 1
        self.events.append(Event(time.time(), kind, text))
        log.log(logging.WARNING if kind == "crash" else logging.INFO, "%s", text)

    def note_state(self, replica: Replica) -> None:
        state = replica.state
        if state == self._said.get(replica) or (state == "broken" and not replica.trouble):
            return
        self._said[replica] = state
        if state == "ready":
            self.note("ready", f"{replica.name} is ready")
        elif state == "broken":
            log.warning("%s takes no requests: %s", replica.name, replica.trouble)

    def note_crash(self, error: str) -> None:
        self.crashes, self.error, self._crashed_at = self.crashes + 1, error, time.monotonic()
        self.next_start_at = self._crashed_at + backoff_s(self.crashes)
        self.note("crash", error)

    def note_steady(self, born_at: float) -> None:
        """One that was started before the last crash proves nothing about starting now."""
        if born_at > self._crashed_at:
            self.crashes, self.error = 0, ""

    def charge(self, seconds: float, devices: int, always_on_devices: int) -> None:
        self.device_s += seconds * devices
        self.always_on_device_s += seconds * always_on_devices
