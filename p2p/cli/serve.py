"""`p2p serve`: run a stage; on rank 0, vLLM's OpenAI server."""

import argparse
import logging
import os
from typing import TYPE_CHECKING, Any

from p2p import files
from p2p.cli import flags
from p2p.cluster.tunnel import directions
from p2p.errors import P2PError
from p2p.pipeline import launch, rank
from p2p.pipeline.drain import Drain, is_requeue
from p2p.serve.front import Front, Start
from p2p.serve.listener import Listener
from p2p.serve.refusals import KEY_VARIABLE, configured_key
from p2p.settings import Settings

if TYPE_CHECKING:
    from p2p.engine.server import Server

log = logging.getLogger(__name__)

TAKES_OTHER_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "Any other flag is read as `vllm serve` reads it. The model may come first, unflagged."
    add = parser.add_argument_group("server", about).add_argument
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", help="(default: 8000)")
    add("--api-key", metavar="KEY", nargs="+", help=f"what clients must send ({KEY_VARIABLE})")
    add("--url-file", metavar="FILE", help="write the server's address there, for --port 0")
    add("--max-queued", metavar="N", help="waiting requests, beyond which 503 (default: 1024)")
    add("--shutdown-timeout", dest="drain_timeout", help=argparse.SUPPRESS)
    flags.add_ring_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    others = list(args.other_flags)
    if others and not others[0].startswith("-") and args.model is None:
        args.model = others.pop(0)
    settings = flags.settings_from(args)
    launch.configure_logs(settings)
    if not launch.is_follower(settings):
        _lead(settings, others, _keys(args.api_key))
        return
    if others:
        with Front(Start(others, settings.log_level, os.getpid())) as front:
            settings = _with_options(settings, front.engine_options())
    launch.follow(settings)


def _keys(given: list[str] | None) -> list[str]:
    if given is None:
        return [key] if (key := configured_key()) else []
    if not all(key.strip() for key in given):
        raise P2PError("--api-key is empty. Give a key, or leave the flag out to need none.")
    return given


def _with_options(settings: Settings, options: dict[str, Any]) -> Settings:
    return settings.model_copy(update={"engine_args": settings.engine_args | options})


def _lead(settings: Settings, others: list[str], keys: list[str]) -> None:
    with Listener(settings.host, settings.port) as listener:
        if not (listener.is_local or keys):
            log.warning(
                "anyone who can reach %s can use this model. Set %s or --api-key.",
                *(listener.place, KEY_VARIABLE),
            )
        if settings.url_file:
            files.replace(settings.url_file, f"http://{listener.reachable_place}\n".encode())
        start = Start(others, settings.log_level, os.getpid(), listener.socket.fileno(), keys)
        with Front(start) as front:
            options = front.engine_options() if others else {}
            if "served_model_name" not in settings.engine_options:
                options = {"served_model_name": settings.model} | options
            _serve(_with_options(settings, options), listener, front, bool(keys))


def _serve(settings: Settings, listener: Listener, front: Front, has_key: bool) -> None:
    def build(leader: rank.Leader) -> "Server":
        from p2p.engine.server import Server

        return Server(leader, front, settings.model, settings.max_queued)

    def announce(scheme: str) -> None:
        log.info("serving on %s://%s/v1, and showing the ring at /ring", scheme, listener.place)
        if "SLURM_JOB_ID" in os.environ and not settings.url_file:
            place = None if listener.is_local else listener.reachable_place
            log.info("%s", directions(os.environ, scheme, listener.port, place, has_key))

    with launch.lead(build, settings) as server:
        listener.hand_over()
        with Drain(settings.drain_timeout, server.can_go_on, server.drain) as drain:
            server.run(announce)
        if is_requeue(drain.signal):
            raise KeyboardInterrupt(drain.signal)
    log.info("done")
