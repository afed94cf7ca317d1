"""A run may end at any moment, and then says only why."""

import secrets
import subprocess
import sys
from unittest.mock import Mock

import pytest

from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.pool_mesh import PoolMesh

A_COMMAND = """
import atexit, os, signal, threading, time, weakref
from p2p.node import exits

def stop():
    signal.raise_signal(signal.SIGTERM)

def main():
    exits.interrupt_on_signals()
    try:
        {work}
    except KeyboardInterrupt as interrupt:
        return interrupt.args[0]
    return 0

exits.run(main)
"""


def ending(work):
    command = [sys.executable, "-c", A_COMMAND.format(work=work)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return ended.returncode, ended.stderr


@pytest.mark.parametrize(
    "moment",
    [
        "weakref.finalize(set(), stop)",
        "os.register_at_fork(after_in_parent=stop); os.fork() or os._exit(0)",
    ],
)
def test_a_signal_is_not_lost_where_python_drops_exceptions(moment):
    assert ending(f"{moment}; time.sleep(20)") == (15, "")


def test_a_thread_that_fails_once_the_command_has_ended_prints_nothing():
    late = "threading.Thread(target=lambda: (threading.main_thread().join(), 1 / 0)).start()"
    assert ending(late) == (0, "")


@pytest.mark.parametrize("is_under_way", [False, True])
def test_a_pools_node_that_ends_while_it_opens_gets_an_error_of_ours(is_under_way):
    options = LinkOptions(0, 1, relay="http://127.0.0.1:9", purpose="pool")
    with PoolMesh(options, secrets.token_bytes(32), Mock()) as mesh:
        mesh.open(None)
        if is_under_way:  # No relay is there to answer.
            mesh.loop.call_soon_threadsafe(mesh.loop.call_later, 0.3, mesh.close)
        else:
            mesh.close()
        with pytest.raises(LinkError, match="links were closed"):
            mesh.reach_relay()
