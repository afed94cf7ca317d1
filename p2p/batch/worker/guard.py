"""Runs a server, and ends all of its processes once standard input closes.

The worker holds the other end, so that happens however the worker dies.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_S = 8
_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    # Orphans become children of this process, so that none gets out of sight.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}.")
        return 127
    codes: dict[int, int] = {}
    # A shell line that ends well may have left its server in the background.
    while _reap(codes) and not codes.get(server.pid):
        if select.select([sys.stdin], [], [], 0.1)[0]:
            break
    _end_all(codes)
    code = codes.get(server.pid, 1)
    return code if code >= 0 else 128 - code


def _reap(codes: dict[int, int]) -> bool:
    """Whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _end_all(codes: dict[int, int]) -> None:
    """Each process is asked when its parent has gone, so a server can end its own in order."""
    asked: set[int] = set()
    deadline = time.monotonic() + GRACE_S
    while _reap(codes):
        is_late = time.monotonic() > deadline
        for child in psutil.Process().children(recursive=is_late):
            with suppress(psutil.Error):
                if is_late:
                    child.kill()
                elif child.pid not in asked:
                    asked.add(child.pid)
                    child.terminate()
        time.sleep(0.02)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
