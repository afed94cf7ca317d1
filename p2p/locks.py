"""One process at a time, on any file system.

Cluster file systems may have no flock, or one that each node keeps to itself. So the holder also
signs a file every second, and a newcomer takes over only from a signature that stands still.
"""

import fcntl
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from p2p.errors import P2PError

log = logging.getLogger(__name__)

BEAT_S = 1.0
SILENT_BEATS = 15
_POLL_S = 0.05
_WIDTH = 400  # Signatures overwrite each other in place, which a full disk allows.


class Held(P2PError):
    """`holder` is " (process 12 on node3)", or empty where that is not known."""

    def __init__(self, path: Path, holder: str) -> None:
        super().__init__(f"{path} is held by another process{holder}.")
        self.holder = holder


def holder(path: Path) -> tuple[str, str] | None:
    """The process id and the host of whoever has lately signed this lock. It disturbs nobody."""
    with suppress(OSError, ValueError), _signature(path).open(errors="replace") as file:
        if time.time() - os.fstat(file.fileno()).st_mtime < SILENT_BEATS * BEAT_S:
            *_, process, _, host = file.read().split()
            return process, host
    return None


def _signature(path: Path) -> Path:
    return path.with_name(f"{path.name}.owner")


class Lock:
    """Entering raises Held after `wait_s`, or OSError. It logs `waiting` if it has to wait.

    It leaves no file behind. After a kill it is free at once on the same machine, if that has
    flock, and otherwise after `SILENT_BEATS`.
    """

    def __init__(self, path: Path, wait_s: float = 0, waiting: str = "") -> None:
        self._path, self._wait_s, self._waiting = path, wait_s, waiting
        self._signature = _signature(path)
        self._token = secrets.token_hex(8)
        self._kernel = "-"  # with flock: which kernel holds it
        self._left, self._signing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._keep_signing, daemon=True)
        self._signed_at = 0.0
        self._is_lost = False

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + self._wait_s
        while True:
            try:
                self._take()
                break
            except Held:
                if time.monotonic() >= deadline:
                    raise
            if self._waiting:
                log.info("%s", self._waiting)
                self._waiting = ""
            time.sleep(_POLL_S)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._thread.join()
        with self._file, suppress(OSError):
            if self._is_mine():
                self._signature.unlink()
                self._path.unlink()

    def check(self) -> None:
        """Call it before a write: a process that was frozen may have been replaced meanwhile."""
        if time.monotonic() - self._signed_at > SILENT_BEATS * BEAT_S / 2:
            self._renew()
        if self._is_lost:
            raise self._held()

    def _take(self) -> None:
        with ExitStack() as unless_taken:
            self._file = unless_taken.enter_context(self._path.open("ab"))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            except BlockingIOError:
                raise self._held() from None
            except OSError:
                self._kernel = "-"
            if not self._is_at_path():  # Its holder removed it between our open and our flock.
                self._file.close()
                return self._take()
            try:
                self._sign(os.O_CREAT | os.O_EXCL)
            except FileExistsError:
                self._take_over()
            unless_taken.pop_all()

    def _take_over(self) -> None:
        earlier = self._read()
        if self._kernel != "-" and self._kernel in earlier.split():
            return self._sign(os.O_CREAT)
        for beat in range(SILENT_BEATS):
            time.sleep(BEAT_S)
            if (now := self._read()) not in (earlier, ""):
                raise self._held()
            if not now and not self._signature.exists():
                break
            if beat == 1:
                log.info("making sure that the process that left %s is gone", self._path)
        self._sign(os.O_CREAT)
        time.sleep(BEAT_S)  # Of two newcomers, the later signature stands.
        if not self._is_mine():
            raise self._held()

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False

    def _keep_signing(self) -> None:
        while not self._left.wait(BEAT_S):
            self._renew()

    def _renew(self) -> None:
        with self._signing, suppress(OSError):
            self._is_lost = self._is_lost or not self._is_mine()
            if not self._is_lost:
                self._sign()

    def _sign(self, flags: int = 0) -> None:
        now, who = time.monotonic(), f"process {os.getpid()} on {socket.gethostname()}"
        # Opened anew each time: NFS shows other nodes a change only from a close to an open.
        with os.fdopen(os.open(self._signature, os.O_WRONLY | flags, 0o666), "w") as file:
            file.write(f"{self._token} {self._kernel} {now} {who}".ljust(_WIDTH))
        self._signed_at = now

    def _is_mine(self) -> bool:
        return self._read().startswith(self._token)

    def _read(self) -> str:
        try:
            return self._signature.read_text(errors="replace").strip()
        except FileNotFoundError:
            return ""

    def _held(self) -> Held:
        who = " ".join(self._read().split()[3:])
        return Held(self._path, f" ({who})" if who and who.isprintable() else "")
