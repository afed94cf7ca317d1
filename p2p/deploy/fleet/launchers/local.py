"""Replicas as processes, each on its share of this machine's or this allocation's devices."""

import logging
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from p2p import files
from p2p.deploy.cluster.replica import serve_command
from p2p.deploy.fleet.config import Config
from p2p.deploy.fleet.home import Home
from p2p.deploy.fleet.launchers import Job, places
from p2p.errors import P2PError
from p2p.node.process import Child, ending

log = logging.getLogger(__name__)

_RECORD, _VERSION = "process.json", 1
_KILL_AFTER_S = 10
# The command runs only once its record is written, so no replica exists that cannot be found.
_WHEN_TOLD = ("sh", "-c", 'read -r go && exec "$@" </dev/null', "sh")


class _Record(msgspec.Struct):
    pid: int
    birth: str | None
    place: places.Place
    version: int = _VERSION

    @property
    def is_alive(self) -> bool:
        return self.birth is not None and _birth(self.pid) == self.birth


def _birth(pid: int) -> str | None:
    """What tells a running process from any other that has had its pid, on any boot or host."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return None if fields[0] in "ZX" else f"{boot} {fields[19]}"


def _is_running(process: psutil.Process) -> bool:
    return process.is_running() and _birth(process.pid) is not None


class LocalLauncher:
    look_every_s = 0.0

    def __init__(self, config: Config, home: Home) -> None:
        self._config, self._home = config, home
        self._places = places.share_out(places.survey(), config)
        self.most = len(self._places)
        self.devices = min((place.devices for place in self._places), default=0)
        if self.most < config.max_replicas:
            log.warning("max_replicas is %d, but the GPUs hold %d.", config.max_replicas, self.most)
        self._children: dict[str, Child] = {}
        self._codes: dict[str, int | None] = {}
        # When each was asked to end, and the processes that it then had.
        self._stopping: dict[str, tuple[float, list[psutil.Process]]] = {}
        self._records: dict[str, _Record] = {}
        for name in home.replicas():
            if record := files.read_record(home.folder(name) / _RECORD, _Record, _VERSION):
                self._records[name] = record

    def start(self, name: str) -> Job:
        config, folder = self._config, self._home.folder(name)
        place = self._free_place()
        flags = [f"--stages={config.stages}", *config.flags]
        host = "0.0.0.0" if place.node else "127.0.0.1"
        try:
            with self._home.log(name).open("ab") as output:
                child = self._children[name] = Child.run(
                    name,
                    [
                        *_WHEN_TOLD,
                        *place.confine(serve_command(config.model, flags, folder, 1, host)),
                    ],
                    env=os.environ | {key: text for key, text in config.env_vars.items() if text},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    detached=True,  # A fleet that starts again adopts it.
                )
        except OSError as error:
            raise P2PError(f"cannot start a process: {error.strerror}.") from None
        with suppress(BrokenPipeError), child.stdin:
            self._records[name] = _Record(child.pid, _birth(child.pid), place)
            files.write_record(folder / _RECORD, self._records[name])
            child.stdin.write(b"\n")
        return self._job(name)

    def _free_place(self) -> places.Place:
        """Places take turns, so that one broken device does not stop every start."""

        def users(place: places.Place) -> int:
            """Adopted replicas may lie across the places, if max_replicas has changed."""
            own = {*place.gpus, *place.cores}
            taken = [record.place for record in self._records.values()]
            return sum(t.node == place.node and bool(own & {*t.gpus, *t.cores}) for t in taken)

        place = min(self._places, key=users)
        if place.gpus and users(place):
            raise P2PError("other replicas of this fleet hold all the GPUs.")
        self._places.remove(place)
        self._places.append(place)
        return place

    def stop(self, name: str) -> None:
        if name not in self._stopping:
            family = []
            with suppress(psutil.Error):
                root = psutil.Process(self._records[name].pid)
                # From here on psutil refuses to signal another process that has the same pid.
                if self.is_alive(name):
                    family = [root, *root.children(recursive=True)]
                    root.terminate()
            self._stopping[name] = time.monotonic(), family
        asked_at, family = self._stopping[name]
        if time.monotonic() - asked_at > _KILL_AFTER_S or not self.is_alive(name):
            for process in family:
                with suppress(psutil.Error):
                    process.kill()

    def look(self) -> dict[str, Job]:
        self._codes.clear()
        for name in list(self._records):
            family = self._stopping.get(name, (0, []))[1]
            if not (self.is_alive(name) or any(map(_is_running, family))):
                del self._records[name]
                self._stopping.pop(name, None)
                if child := self._children.pop(name, None):
                    self._codes[name] = child.wait()
        return {name: self._job(name) for name in self._records}

    def _job(self, name: str) -> Job:
        record = self._records[name]
        return Job(f"pid {record.pid}, {record.place}")

    def is_alive(self, name: str) -> bool:
        return (record := self._records.get(name)) is not None and record.is_alive

    def ending(self, name: str) -> str:
        code = self._codes.get(name)
        return "it has ended" if code is None else ending("it", code).removesuffix(".")
