"""Keeps a second worker off a part.

Cluster file systems may have no flock, or one that each node keeps to itself. So the owner also
signs a file every second, and a newcomer takes over only from a signature that stands still.
"""

import fcntl
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from p2p.batch.worker.disk import cannot_write
from p2p.batch.worker.layout import Layout
from p2p.batch.worker.stop import Stop
from p2p.errors import P2PError

BEAT_S = 1.0
SILENT_BEATS = 15
_WIDTH = 400  # Signatures overwrite each other in place, which a full disk allows.


class Claim:
    def __init__(self, layout: Layout, stop: Stop) -> None:
        self._layout, self._stop, self._path = layout, stop, layout.own("owner")
        self._token = secrets.token_hex(8)
        self._kernel = "-"  # with flock: which kernel holds it
        self._left, self._signing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._keep_signing, daemon=True)
        self._signed_at = 0.0
        self._is_lost = False

    def __enter__(self) -> Self:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = self._layout.own("lock").open("ab")
            try:
                self._take()
            except BaseException:
                self._lock.close()
                raise
        except OSError as error:
            raise cannot_write(self._layout.folder, error) from None
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._thread.join()
        with self._lock, suppress(OSError):
            if self._read().startswith(self._token):
                self._path.unlink()

    def check(self) -> None:
        """Call it before a write: a worker that was frozen may have been replaced meanwhile."""
        if time.monotonic() - self._signed_at > SILENT_BEATS * BEAT_S / 2:
            self._renew()
        if self._is_lost:
            raise self._refusal()

    def _take(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except BlockingIOError:
            raise self._refusal() from None
        except OSError:
            pass
        try:
            self._sign(os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            earlier = self._read()
            is_dead = self._kernel != "-" and self._kernel in earlier.split()
            for _ in range(0 if is_dead else SILENT_BEATS):
                time.sleep(BEAT_S)
                self._stop.check()
                if self._read() not in (earlier, ""):
                    raise self._refusal() from None
            self._sign(os.O_CREAT)
            if not is_dead:
                time.sleep(BEAT_S)  # Of two newcomers, the later signature stands.
                if not self._read().startswith(self._token):
                    raise self._refusal() from None

    def _keep_signing(self) -> None:
        while not self._left.wait(BEAT_S):
            self._renew()

    def _renew(self) -> None:
        with self._signing, suppress(OSError):
            self._is_lost = self._is_lost or not self._read().startswith(self._token)
            if not self._is_lost:
                self._sign()

    def _sign(self, flags: int = 0) -> None:
        now, who = time.monotonic(), f"process {os.getpid()} on {socket.gethostname()}"
        # Opened anew each time: NFS shows other nodes a change only from a close to an open.
        with os.fdopen(os.open(self._path, os.O_WRONLY | flags, 0o666), "w") as file:
            file.write(f"{self._token} {self._kernel} {now} {who}".ljust(_WIDTH))
        self._signed_at = now

    def _read(self) -> str:
        try:
            return self._path.read_text(errors="replace").strip()
        except FileNotFoundError:
            return ""

    def _refusal(self) -> "Taken":
        who = " ".join(self._read().split()[3:])
        who = f" ({who})" if who and who.isprintable() else ""
        return Taken(
            f"another worker{who} has rank {self._layout.part} of {self._layout.folder}. "
            "Stop it, or give this one another --rank or output folder."
        )


class Taken(P2PError):
    """The part's files are another worker's, the progress file among them."""
