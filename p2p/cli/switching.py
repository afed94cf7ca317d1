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

from p2p.errors import P2PError
from p2p.node.pool.home import Home, Switch

log = logging.getLogger(__name__)

_LOOK_S = 0.5
_VARIABLE = "P2P_SWITCHED_TO"  # from one process to the next
# These were the earlier model's.
_OF_A_MODEL = ("revision", "draft_model")


def switched_flags() -> dict[str, str | None]:
    """What replaces the command line's, in a process that `p2p pool switch` has led to."""
    if not (text := os.environ.pop(_VARIABLE, "")):
        return {}
    revision, _, model = text.partition(" ")
    return dict.fromkeys(_OF_A_MODEL) | {"model": model, "revision": revision or None}


@contextmanager
def switching(home: Home) -> Iterator[None]:
    asked: list[Switch] = []
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(_LOOK_S):
            with suppress(P2PError):
                if home.status() and (switch := home.led().switch):
                    log.info("switching to %s", switch.model)
                    asked.append(switch)
                    return os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="p2p-switch", daemon=True).start()
    environment = dict(os.environ)  # before the engine adds to it
    try:
        yield
    except KeyboardInterrupt:
        if not asked:
            raise
    finally:
        is_over.set()
    if asked:
        environment[_VARIABLE] = f"{asked[0].revision or ''} {asked[0].model}"
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
