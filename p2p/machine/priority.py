"""Which of the threads that share a core runs first."""

import ctypes
import os
import platform
import struct
from contextlib import suppress
from pathlib import Path

SLICE_NS = 100_000  # the least that Linux takes
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_ATTRIBUTES = struct.Struct("=IIQiIQQQ")


def wake_promptly() -> None:
    """Ask for short time slices, for this thread and those that it starts.

    That needs no privilege and gives no larger share of the core. Linux before 6.12 ignores it.
    """
    number = _SCHED_SETATTR.get(platform.machine())
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = _ATTRIBUTES.pack(_ATTRIBUTES.size, os.SCHED_OTHER, 0, nice, 0, SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(0), attributes, 0)


def give_way() -> None:
    """This process and its forks get the CPU last, and are the first to go if memory runs out."""
    os.nice(19)
    # Linux may share the CPU between sessions first, where a process's own priority does not count.
    for name, value in (("autogroup", "19"), ("oom_score_adj", "1000")):
        with suppress(OSError):
            Path("/proc/self", name).write_text(value)


def only_when_idle(name: str) -> None:
    """This process's threads of that name no longer interrupt any other."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (thread / "comm").read_text().strip() == name:
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
