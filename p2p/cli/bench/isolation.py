"""Cuts this process off from the network, since iroh and vLLM call out by default."""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

from p2p.errors import P2PError

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def isolate() -> None:
    """Move this process, and all that it starts, to a network namespace with only loopback.

    Call it before any thread starts: a thread that already runs would stay outside.
    """
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise RuntimeError("isolate() must run before any thread starts")
    isolate_thread()


def isolate_thread() -> None:
    """The same for this thread alone, in a process that has already been cut off."""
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
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ.update(HF_HUB_OFFLINE="1", UV_OFFLINE="1")
