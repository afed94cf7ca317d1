"""Cuts this process off from the network, since iroh and vLLM call out by default."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

from p2p.errors import P2PError

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000


def isolate() -> None:
    """Move this process, and all that it starts, to a network namespace with only loopback.

    Call it before any thread starts: a thread that already runs would stay outside.
    """
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise RuntimeError("isolate() must run before any thread starts")
    isolate_thread()


def isolate_thread() -> None:
    """The same for this thread alone, in a process that has already been cut off."""
    ip = shutil.which("ip", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if ip is None:
        raise P2PError("the `ip` program is missing. Install iproute2 (apt install iproute2).")

    uid, gid = os.getuid(), os.getgid()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(CLONE_NEWNET) != 0:
        try:
            if libc.unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
            Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        except OSError as error:
            raise P2PError(
                f"cannot make a network namespace ({error.strerror}). Allow unprivileged user "
                "namespaces (on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0), "
                "or run as root."
            ) from error
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    os.environ.update(HF_HUB_OFFLINE="1", UV_OFFLINE="1")
