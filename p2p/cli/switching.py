"""How a server that leads a pool takes up another model: it ends, and starts again in its place.

Members come back by themselves, as after any restart.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from p2p.errors import P2PError
from p2p.node.pool.home import Home, Switch

log = logging.getLogger(__name__)

_LOOK_S = 0.5
_VARIABLE = "P2P_SWITCHED_TO"  # from one process to the next: the model before, and the model now


def switched_flags() -> dict[str, str | None]:
    """What replaces the command line's, in a process that `p2p pool switch` has led to."""
    if (now := _switches()[-1]) is None:
        return {}
    return {"model": now.model, "revision": now.revision, "draft_model": None}


@contextmanager
def switching(home: Home) -> Iterator[None]:
    """A model that fails before it has ever run gives way to the one before."""
    switches, environment = _switches(), dict(os.environ)  # before the engine adds to it
    following: list[Switch | None] = []
    has_run, is_over = threading.Event(), threading.Event()

    def watch() -> None:
        while not is_over.wait(_LOOK_S):
            with suppress(P2PError):
                if (status := home.status()) and status.state == "ready":
                    has_run.set()
                if status and (switch := home.led().switch):
                    log.info("switching to %s", switch.model)
                    following.extend([switches[-1], switch])
                    return os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="p2p-switch", daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        if not following:
            raise
    except P2PError as error:
        if has_run.is_set() or len(switches) < 2:
            raise
        log.warning("going back to the model before: %s", error)
        following = switches[:1]
    finally:
        is_over.set()
    if following:
        environment[_VARIABLE] = msgspec.json.encode(following).decode()
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _switches() -> list[Switch | None]:
    """None stands for the command line's model."""
    return msgspec.json.decode(os.environ.get(_VARIABLE, "[null]"), type=list[Switch | None])
