"""Starts the processes that the settings ask for.

    the command, on rank 0: scheduler ─┬─ node            on any other rank: node
                                       └─ fork server ─ workers           └─ fork server ─ worker

One stage alone needs no ring, and runs on vLLM's own engine in the command's process.
"""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from p2p import logs
from p2p.engine import environment
from p2p.engine.failures import explained
from p2p.engine.leader import watchdog
from p2p.engine.leader.context import Leader
from p2p.engine.leader.ring import Ring
from p2p.engine.stage.main import run_worker
from p2p.errors import P2PError
from p2p.machine import devices, toolchain
from p2p.node import exits, pipe
from p2p.node.fork_server import ForkServer
from p2p.node.holding import Holding
from p2p.node.process import Child, set_title
from p2p.protocol import handshake, messages, options
from p2p.protocol.messages import Abort, Assignment
from p2p.settings import Settings

if TYPE_CHECKING:
    from p2p.engine.leader.generator import Generator

log = logging.getLogger(__name__)

_NODE_ENDS_S = 25  # it delivers its last frames, and waits for its workers to go
# Variables left from a run between machines must not steer one on this machine.
_NO_LINKS = {"rank": 0, "world_size": 1, "iroh_relay": "off", "iroh_peer_id": None}


class Engine(Protocol):
    def close(self) -> None: ...


E = TypeVar("E", bound=Engine)


def configure_logs(settings: Settings) -> None:
    rank = 0 if settings.stages else settings.link_options.rank
    logs.configure(settings.log_level, rank if settings.stage_count > 1 else None)


def is_follower(settings: Settings) -> bool:
    return settings.stages is None and settings.rank > 0


def follow(settings: Settings) -> None:
    """Be a rank above 0, until rank 0 ends the run."""
    holdings, forks = _find_holdings(settings), ForkServer()
    with forks.launch(environment.preload, partial(run_worker, holdings, False)):
        from p2p.node.node import Node  # iroh, which no worker is to inherit

        Node(settings, holdings, forks).run()
    log.info("done")


def generator(leader: Leader) -> "Generator":
    from p2p.engine.leader.generator import Generator

    return Generator(leader)


@contextmanager
def lead(build: Callable[[Leader], E], settings: Settings) -> Iterator[E]:
    """Be rank 0. Leaving the context ends the run on every stage."""
    if settings.stages:
        settings = settings.model_copy(update=_NO_LINKS)
    holdings = _find_holdings(settings)
    first = holdings[0]
    with ExitStack() as running:
        if settings.stage_count == 1:
            assignment = first.prepare(handshake.agree([first.offer], settings.layers))
            ring, progress = None, running.enter_context(watchdog.watching(settings))
        else:
            ring, progress = running.enter_context(_ring(settings, holdings)), watchdog.Progress()
            assignment = ring.assignment()
        with explained(0, "starting"):
            config = _configure(first, assignment)
            engine = build(Leader(first.settings, config, assignment.split, ring, progress))
        log.info("ready")
        yield engine
    engine.close()


def _configure(first: Holding, assignment: Assignment) -> object:
    """The scheduler's config is the first stage's, since vLLM's defaults depend on the device."""
    devices.Share(first.share.gpu).take()
    environment.prepare(0, assignment.split, first.settings.log_level)
    from p2p.engine.config import stage_config

    return stage_config(first, assignment, first.settings.engine_options, assignment.speculation)


def _find_holdings(settings: Settings) -> list[Holding]:
    exits.stop_with_uv()
    gpus, workers = devices.visible_gpus(), options.workers(settings.engine_options)
    if gpus and (found := toolchain.prepare()):
        for warning in found.warnings:
            log.warning("%s", warning)
    if settings.stage_count > 1 and settings.stages:
        shares = devices.share_out(settings.stages, gpus, sorted(os.sched_getaffinity(0)), workers)
    else:
        shares = [devices.pick(gpus, None if settings.stages else settings.local_rank, workers)]
    environment.prepare(0, (), settings.log_level)
    size = {"world_size": settings.stage_count}
    return [
        Holding(settings.model_copy(update=size | {"rank": rank}), share)
        for rank, share in enumerate(shares, settings.rank)
    ]


@contextmanager
def _ring(settings: Settings, holdings: list[Holding]) -> Iterator[Ring]:
    """The node starts before vLLM is imported, and the fork server after, to share that import."""
    forks, (ours, theirs) = ForkServer(), pipe.pair()
    with ExitStack() as running, ours:
        with theirs, forks.orders:
            lead_node = partial(_lead_node, settings, holdings, forks, theirs)
            files = theirs.fileno(), forks.orders.fileno()
            node = running.enter_context(Child.fork("rank 0's node", lead_node, files, True))
        reaper = exits.Reaper()
        ring = Ring(ours, settings.stage_count, reaper.arm, node.stop)
        try:
            environment.preload()
            running.enter_context(forks.launch(lambda: None, partial(run_worker, holdings, True)))
            yield ring
            ring.end(messages.Finish())
        except BaseException as error:
            ring.end(exits.farewell(0, error))
            raise
        finally:
            reaper.stand_down()
            node.wait(_NODE_ENDS_S)


def _lead_node(
    settings: Settings, holdings: list[Holding], forks: ForkServer, scheduler: socket.socket
) -> None:
    from p2p.node.node import Node

    set_title("node")
    try:
        Node(settings, holdings, forks, scheduler).run()
    except P2PError as error:  # The scheduler has heard, unless the node could not even start.
        pipe.Pipe(scheduler).send(messages.encode(Abort(str(error), "final")))
