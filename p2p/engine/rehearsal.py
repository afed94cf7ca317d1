"""Has vLLM judge a model by its config, before any of its weights are downloaded."""

import hashlib
import logging
import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

from p2p import files
from p2p.engine.failures import explained
from p2p.errors import P2PError
from p2p.node.holding import Seat
from p2p.node.process import Child
from p2p.protocol.messages import Assignment
from p2p.shards.store import Cache

log = logging.getLogger(__name__)


def run(
    seat: Seat, assignment: Assignment, configure: Callable[[Seat, Assignment], object]
) -> None:
    """In a fork, since the node has yet to start, and is not to inherit vLLM."""
    settings = seat.settings
    case = (
        version("vllm"),
        assignment.folder,
        assignment.split,
        settings.engine_options,
        seat.share.gpu,
    )
    name = hashlib.sha256(repr(case).encode()).hexdigest()[:32]
    passed = Cache.at(settings.download_dir).own / "rehearsed-v1" / name
    if passed.exists():
        return
    log.info("checking that %s can run here, before its weights are downloaded", settings.model)
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def judge() -> None:
        logging.disable(logging.WARNING)  # The real start will say the same.
        try:
            with explained(0, "starting"):
                configure(seat, assignment)
            theirs.send_bytes(b"")
        except P2PError as error:
            theirs.send_bytes(str(error).encode(errors="replace"))

    with ours, Child.fork("the check of the model", judge, [theirs.fileno()]) as child:
        theirs.close()
        try:
            refusal = ours.recv_bytes().decode()
        except EOFError:
            refusal = child.stop(grace_s=1)
    if refusal:
        raise P2PError(refusal)
    with suppress(OSError):  # A read-only cache costs only time.
        files.write_whole(passed, b"")
