"""Starts the processes that the settings ask for.

    the command, on rank 0: scheduler ─┬─ node            on any other rank: node
                                       └─ fork server ─ workers           └─ fork server ─ worker

One stage alone needs no ring, and runs on vLLM's own engine in the command's process. In a pool,
the leader is as rank 0, and a member as any other.
"""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from p2p import cpu, logs
from p2p.engine import environment, rehearsal
from p2p.engine.failures import explained
from p2p.engine.leader import watchdog
from p2p.engine.leader.context import Leader
from p2p.engine.leader.ring import Ring
from p2p.engine.worker_main import SeatFor, run_worker
from p2p.errors import P2PError
from p2p.machine import devices, toolchain
from p2p.node import exits, pipe
from p2p.node.fork_server import ForkServer
from p2p.node.holding import Holding, Seat, adapters_of
from p2p.node.pool.crew import seat_for
from p2p.node.pool.leading import Leading, shares_of
from p2p.node.process import Child, set_title
from p2p.protocol import handshake, messages, options
from p2p.protocol.messages import Abort, Assignment
from p2p.settings import Settings
from p2p.transport.invitation import Invitation

if TYPE_CHECKING:
    from p2p.engine.leader.generator import Generator
    from p2p.node.node import Node

log = logging.getLogger(__name__)

_NODE_ENDS_S = 25  # it delivers its last frames, and waits for its workers to go
# Variables left from a run between machines must not steer one on this machine.
_NO_LINKS = {"rank": 0, "world_size": 1, "iroh_relay": "off", "iroh_peer_id": None}


class Engine(Protocol):
    def close(self) -> None: ...


E = TypeVar("E", bound=Engine)
_MakeNode = Callable[[ForkServer, socket.socket], "Node"]
_Configure = Callable[[Seat, Assignment], Any]
_Led = tuple[Seat, Assignment, Ring | None, watchdog.Progress]


def configure_logs(settings: Settings) -> None:
    rank = 0 if settings.stages else settings.link_options.rank
    logs.configure(settings.log_level, rank if settings.stage_count > 1 else None)


def is_follower(settings: Settings) -> bool:
    return settings.stages is None and settings.rank > 0 and not settings.leads_a_pool


def follow(settings: Settings) -> None:
    """Be a rank above 0, until rank 0 ends the run."""
    holdings, forks = _find_holdings(settings), ForkServer()
    with forks.launch(environment.preload, partial(run_worker, _by_rank(holdings), False)):
        from p2p.node.fixed import FixedNode  # iroh, which no worker is to inherit

        FixedNode(settings, holdings, forks).run()
    log.info("done")


def join(settings: Settings, invitation: Invitation) -> None:
    """Be a member of a pool, until its leader or this machine's user says otherwise."""
    _ready_machine(settings)
    links, shares, forks = (
        settings.pool_link_options(invitation.relay_mode),
        shares_of(settings),
        ForkServer(),
    )
    with forks.launch(
        environment.preload, partial(run_worker, partial(seat_for, settings, shares), False)
    ):
        from p2p.node.pool.member import MemberNode
        from p2p.transport.identity import stage_key

        with stage_key(links) as key:
            MemberNode(settings, len(shares), forks, links, key, invitation).run()
    log.info("left the pool")


def generator(leader: Leader) -> "Generator":
    from p2p.engine.leader.generator import Generator

    return Generator(leader)


@contextmanager
def lead(
    build: Callable[[Leader], E],
    settings: Settings,
    pool: Leading | None = None,
    may_embed: bool = False,
) -> Iterator[E]:
    """Be rank 0, or a pool's leader. Leaving the context ends the run on every stage."""
    adapters_of(settings)  # A bad one is refused before any process starts.
    configure = _configure_pool if pool else _configure if may_embed else _configure_generating
    with ExitStack() as running:
        if pool is not None:
            first, assignment, ring, progress = _lead_pool(pool, running)
        else:
            first, assignment, ring, progress = _lead_ranks(settings, configure, running)
        with explained(0, "starting"):
            config = configure(first, assignment)
            engine = build(Leader(first.settings, config, assignment.split, ring, progress))
        log.info("ready")
        yield engine
    engine.close()


def _lead_ranks(settings: Settings, configure: _Configure, running: ExitStack) -> _Led:
    if settings.stages:
        settings = settings.model_copy(update=_NO_LINKS)
    holdings = _find_holdings(settings)
    first = holdings[0]
    if first.preview is not None:
        split = first.offer.split or ()
        rehearsal.run(first, Assignment(split, str(first.preview()), {}, None), configure)
    if settings.stage_count == 1:
        assignment = first.prepare(handshake.agree([first.offer], settings.layers))
        return first, assignment, None, running.enter_context(watchdog.watching(settings))

    def node(forks: ForkServer, scheduler: socket.socket) -> "Node":
        from p2p.node.fixed import FixedNode

        return FixedNode(settings, holdings, forks, scheduler)

    ring = running.enter_context(_ring(settings.stage_count, node, _by_rank(holdings)))
    return first, ring.assignment(), ring, watchdog.Progress()


def _lead_pool(pool: Leading, running: ExitStack) -> _Led:
    def node(forks: ForkServer, scheduler: socket.socket) -> "Node":
        from p2p.node.pool.leader import LeaderNode

        return LeaderNode(pool, forks, scheduler)

    _ready_machine(pool.settings)
    first = Seat(pool.settings, pool.shares[0] if pool.shares else devices.Share())
    if not pool.shared.is_here:
        rehearsal.run(first, pool.shared.assignment, _configure_pool)
    seats = partial(seat_for, pool.settings, pool.shares)
    ring = running.enter_context(_ring(None, node, seats, pool.printed_to))
    return first, pool.shared.assignment, ring, watchdog.Progress()


def _configure(first: Seat, assignment: Assignment) -> Any:
    """The scheduler's config is the first stage's, since vLLM's defaults depend on the device."""
    devices.Share(first.share.gpu).take()
    environment.prepare(0, assignment.split, first.settings.log_level)
    from p2p.engine.config import scheduler_config

    return scheduler_config(first, assignment)


def _configure_generating(first: Seat, assignment: Assignment) -> Any:
    config = _configure(first, assignment)
    if config.model_config.runner_type != "generate":
        raise P2PError(
            f"{config.model_config.architecture} does not generate text: vLLM runs it as a pooling "
            "model. For embeddings, use `p2p serve` or `p2p batch run`."
        )
    return config


def _configure_pool(first: Seat, assignment: Assignment) -> Any:
    cpu.holds_layers = False
    config = _configure(first, assignment)
    if config.model_config.requires_raw_input_tokens and not first.settings.share_text:
        raise P2PError(
            "this model's middle layers read token ids, so members would get the text of every "
            "request. Pass --share-text to let them."
        )
    return config


def _ready_machine(settings: Settings) -> None:
    exits.stop_with_uv()
    if devices.visible_gpus() and (found := toolchain.prepare()):
        for warning in found.warnings:
            log.warning("%s", warning)
    environment.prepare(0, (), settings.log_level)


def _find_holdings(settings: Settings) -> list[Holding]:
    gpus, workers = devices.visible_gpus(), options.workers(settings.engine_options)
    if settings.stage_count > 1 and settings.stages:
        shares = devices.share_out(settings.stages, gpus, sorted(os.sched_getaffinity(0)), workers)
    else:
        shares = [devices.pick(gpus, None if settings.stages else settings.local_rank, workers)]
    _ready_machine(settings)
    size = {"world_size": settings.stage_count}
    return [
        Holding(settings.model_copy(update=size | {"rank": rank}), share)
        for rank, share in enumerate(shares, settings.rank)
    ]


def _by_rank(holdings: list[Holding]) -> SeatFor:
    return lambda rank, _: next(each for each in holdings if each.settings.rank == rank)


@contextmanager
def _ring(stages: int | None, node: _MakeNode, seats: SeatFor, *files: int) -> Iterator[Ring]:
    """The node starts before vLLM is imported, and the fork server after, to share that import."""
    forks, (ours, theirs) = ForkServer(), pipe.pair()
    with ExitStack() as running, ours:
        with theirs, forks.orders:
            lead_node = partial(_lead_node, node, forks, theirs)
            kept = theirs.fileno(), forks.orders.fileno(), *files
            child = running.enter_context(Child.fork("rank 0's node", lead_node, kept, True))
        reaper = exits.Reaper()
        ring = Ring(ours, stages, reaper.arm, child.stop)
        try:
            environment.preload()
            running.enter_context(forks.launch(lambda: None, partial(run_worker, seats, True)))
            yield ring
            ring.end(messages.Finish())
        except BaseException as error:
            ring.end(exits.farewell(0, error))
            raise
        finally:
            reaper.stand_down()
            child.wait(_NODE_ENDS_S)


def _lead_node(node: _MakeNode, forks: ForkServer, scheduler: socket.socket) -> None:
    set_title("node")
    try:
        node(forks, scheduler).run()
    except P2PError as error:  # The scheduler has heard, unless the node could not even start.
        pipe.Pipe(scheduler).send(messages.encode(Abort(str(error), "final")))
