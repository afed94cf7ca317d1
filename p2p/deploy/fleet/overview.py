"""A fleet at one moment. It keeps this in a file, for `p2p fleet status` and for its next run."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Literal

import msgspec

from p2p import files
from p2p.data.escaping import printable

VERSION = 1

# `failing`: replicas keep crashing, and requests are refused until the next start is due.
State = Literal["serving", "failing", "stopping", "stopped"]
ReplicaState = Literal["queued", "starting", "ready", "broken", "draining", "stopping"]
EventKind = Literal["start", "successor", "adopt", "ready", "drain", "resume", "stop", "crash"]
Outcome = Literal["answered", "cut", "failed", "refused", "abandoned"]


class ReplicaStatus(msgspec.Struct):
    name: str
    state: ReplicaState
    where: str
    requests: int
    kv_use: float
    age_s: float
    note: str


class Event(msgspec.Struct):
    at: float  # Unix time
    kind: EventKind
    text: str


class Status(msgspec.Struct, kw_only=True):
    version: int = VERSION
    name: str
    model: str
    launcher: str
    fingerprint: str
    url: str
    at: float = 0  # Unix time
    state: State = "serving"
    wanted: int = 0
    max_replicas: int = 0
    replicas: list[ReplicaStatus] = []
    queued: int = 0
    crashes: int = 0  # in a row
    error: str = ""  # of the last crash
    next_start_in_s: float = 0
    # These three go on from one run to the next.
    device_s: float = 0
    always_on_device_s: float = 0
    events: list[Event] = []  # the latest
    event_counts: dict[EventKind, int] = {}
    outcomes: dict[Outcome, int] = {}
    retries: int = 0
    dispatched: int = 0
    waited_s: float = 0


def read(path: Path) -> Status | None:
    """None if the fleet has never run."""
    return files.read_record(path, Status, VERSION)


def describe(status: Status, is_running: bool, folder: Path) -> str:
    if is_running:
        state = f"{status.state} on {status.url}"
    elif status.state == "stopped":
        state = "stopped"
    else:
        state = f"killed at {_clock(status.at)}"
        state += ". Start it again to adopt or stop these replicas" * bool(status.replicas)
    ready = sum(replica.state == "ready" for replica in status.replicas)
    share = status.device_s / status.always_on_device_s if status.always_on_device_s else 0
    facts = {
        "Fleet": f"{status.name}, {state}",
        "Model": status.model,
        "Replicas": f"{ready} ready; {status.wanted} wanted of the {status.launcher} launcher, "
        f"and {status.max_replicas} at most",
        "Requests": f"{status.queued} queued, {sum(r.requests for r in status.replicas)} running"
        + "".join(f", {count} {outcome}" for outcome, count in status.outcomes.items()),
        "Device-hours": f"{status.device_s / 3600:.2f}, against "
        f"{status.always_on_device_s / 3600:.2f} always on ({share:.0%})",
        "Logs": str(folder),
    }
    if status.crashes:
        wait = f" Next start in {status.next_start_in_s:.0f} s." * (status.next_start_in_s > 0)
        facts["Crashes"] = f"{status.crashes} in a row.{wait} {status.error}"
    lines = [f"{name:<14}{value}" for name, value in facts.items()]
    if status.replicas:
        lines += ["", f"{'Replica':<10}{'State':<10}{'Requests':>8}{'KV':>6}{'Age':>10}  Where"]
        lines += [
            f"{r.name:<10}{r.state:<10}{r.requests:>8}{r.kv_use:>6.0%}"
            f"{timedelta(seconds=round(r.age_s))!s:>10}  {r.where}{f' ({r.note})' * bool(r.note)}"
            for r in status.replicas
        ]
    if status.events:
        lines += ["", *(f"{_clock(event.at)}  {event.text}" for event in status.events)]
    return printable("\n".join(lines))


def _clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
