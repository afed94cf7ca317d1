"""`p2p serve`: run a stage; on rank 0, vLLM's OpenAI server."""

import argparse
import logging
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from p2p import files
from p2p.cli import flags
from p2p.cli.switching import switched_flags, switching
from p2p.deploy.cluster.tunnel import directions
from p2p.engine import launch
from p2p.engine.leader.context import Leader
from p2p.engine.leader.drain import Drain
from p2p.errors import P2PError
from p2p.node.exits import is_requeue
from p2p.node.pool.home import Home
from p2p.node.pool.leading import leading
from p2p.origins import Origins
from p2p.planning.pool import USUAL_TOKENS
from p2p.planning.throughput import Load
from p2p.serve import access, page, proof
from p2p.serve.front import Front, Start
from p2p.serve.gate import Gate
from p2p.serve.listener import Listener
from p2p.serve.refusals import KEY_VARIABLE
from p2p.settings import Settings
from p2p.settings.declared import POOL, SERVER

if TYPE_CHECKING:
    from p2p.engine.leader.server import Server

log = logging.getLogger(__name__)

TAKES_OTHER_FLAGS = True
_USUALLY_AT_ONCE = 256  # a batch's requests, for which its pool plans at first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The model may come first, with no flag."
    group = flags.add_group(parser, SERVER)
    add = group.add_argument
    add("--api-key", metavar="KEY", nargs="+", help=f"what clients must send ({KEY_VARIABLE})")
    access.add_flag(group)
    add("--shutdown-timeout", dest="drain_timeout", help=argparse.SUPPRESS)
    # From a batch worker. If the file exists when this server is stopped, its pool's work is done.
    add("--done-file", type=Path, help=argparse.SUPPRESS)
    flags.add_group(parser, POOL)
    flags.add_ring_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    others = list(args.other_flags)
    if others and not others[0].startswith("-") and args.model is None:
        args.model = others.pop(0)
    settings = flags.settings_from(args).model_copy(update=switched_flags())
    launch.configure_logs(settings)
    if not launch.is_follower(settings):
        origins = Origins(settings.host, access.allowed_origins(args.allowed_origins))
        identity = proof.identity(settings.url_file.parent) if settings.url_file else ""
        can_switch = settings.leads_a_pool and args.done_file is None
        with switching(Home(settings.pool)) if can_switch else nullcontext():
            _lead(settings, others, Gate(origins, _keys(args.api_key), identity), args.done_file)
        return
    if others:
        with Front(Start(others, settings.log_level)) as front:
            settings = _with_options(settings, front.engine_options())
    launch.follow(settings)


def _keys(given: list[str] | None) -> list[str]:
    if given is None:
        return [key] if (key := access.configured_key()) else []
    if not all(key.strip() for key in given):
        raise P2PError("--api-key is empty. Give a key, or leave the flag out to need none.")
    return given


def _with_options(settings: Settings, options: dict[str, Any]) -> Settings:
    return settings.model_copy(update={"engine_args": settings.engine_args | options})


def _lead(settings: Settings, others: list[str], gate: Gate, done_file: Path | None) -> None:
    pool_file = Home(settings.pool).status_file if settings.leads_a_pool else None
    pages = partial(page.while_starting, gate, pool_file)
    with Listener(settings.host, settings.port, gate.origins, pages) as listener:
        if pool_file:
            log.info("showing the pool at http://%s/ring", listener.place)
        if not (listener.is_local or gate.keys):
            log.warning(
                "anyone who can reach %s can use this model. Set %s or --api-key.",
                *(listener.place, KEY_VARIABLE),
            )
        if settings.url_file:
            files.replace(settings.url_file, f"http://{listener.reachable_place}\n".encode())
        start = Start(others, settings.log_level, listener.socket.fileno(), gate, pool_file)
        with Front(start) as front:
            options = front.engine_options() if others else {}
            if "served_model_name" not in settings.engine_options:
                options = {"served_model_name": settings.model} | options
            settings = _with_options(settings, options)
            _serve(settings, others, listener, front, bool(gate.keys), done_file)


def _fingerprint(settings: Settings, others: list[str]) -> str | None:
    """Of the model, and of the settings that decide its answers."""
    from p2p.data.results import model, options, origin

    given = settings.model_dump(exclude_defaults=True, exclude=set(settings.sampling))
    given |= options.parse(others)[0] | {"model": settings.model}
    try:
        return origin.FINGERPRINT_PREFIX + model.of_pipeline(given, every_byte=False).id
    except P2PError as error:  # the stages have found their weights, so this need not end them
        log.warning("system_fingerprint will not name the model: %s", error)
        return None


def _serve(
    settings: Settings,
    others: list[str],
    listener: Listener,
    front: Front,
    has_key: bool,
    done_file: Path | None,
) -> None:
    def build(leader: Leader) -> "Server":
        from p2p.engine.leader.server import Server

        return Server(leader, front, _fingerprint(settings, others))

    def announce(scheme: str) -> None:
        log.info("serving on %s://%s/v1, and showing the ring at /ring", scheme, listener.place)
        if "SLURM_JOB_ID" in os.environ and not settings.url_file:
            place = None if listener.is_local else listener.reachable_place
            log.info("%s", directions(os.environ, scheme, listener.port, place, has_key))

    requests = (settings.max_num_seqs or _USUALLY_AT_ONCE) if done_file else 1
    load = Load(requests, USUAL_TOKENS, USUAL_TOKENS)
    led = leading(settings, load, not done_file, 1) if settings.leads_a_pool else None
    with led or nullcontext() as pool, launch.lead(build, settings, pool, may_embed=True) as server:
        listener.hand_over()
        try:
            with Drain(settings.drain_timeout, server.leader.is_whole, server.drain) as drain:
                server.run(announce)
            if is_requeue(drain.signal):
                raise KeyboardInterrupt(drain.signal)
        except KeyboardInterrupt:
            if not (done_file and done_file.exists()):
                raise
    log.info("done")
