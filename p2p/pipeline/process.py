"""Makes sure that a stage's process ends when it should, whatever it is busy with."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

# A stage that waits for a message gives up at once. One that is loading weights or compiling
# would not look up for minutes, so it gets this long.
GRACE_S = 3.0
_PR_SET_PDEATHSIG = 1


class Reaper:
    """Ends the process soon after the ring fails, unless it is already on its way out."""

    def __init__(self) -> None:
        self._leaving = threading.Event()

    def arm(self, reason: str) -> None:
        threading.Thread(target=self._reap, args=(reason,), daemon=True).start()

    def stand_down(self) -> None:
        self._leaving.set()

    def _reap(self, reason: str) -> None:
        if not self._leaving.wait(GRACE_S):
            with suppress(OSError):
                os.write(sys.stderr.fileno(), f"error: {reason}\n".encode())
            os._exit(1)


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when the one that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def stop_with_uv() -> None:
    """Under `uv run`, the process that users see and kill is uv, and SIGKILL is not passed on."""
    parent = os.getppid()
    with suppress(OSError):
        if Path(f"/proc/{parent}/comm").read_text().strip() == "uv":
            threading.Thread(target=_stop_after, args=(parent,), daemon=True).start()


def _stop_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_S)
    os._exit(1)
