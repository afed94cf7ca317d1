"""Makes the checks with which `p2p serve` begins, for a replica that will start elsewhere.

Its arguments are the GPUs of each node (0 if unknown), and then the flags of `p2p serve`.
"""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from p2p.cli import flags, serve
from p2p.errors import P2PError
from p2p.machine import devices
from p2p.node.holding import find_source
from p2p.protocol import options, speculation
from p2p.serve.front import Front, Start
from p2p.settings import Settings
from p2p.shards.locate import locate


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise P2PError(f"{message}.")


def check(words: list[str], gpus: int) -> None:
    parser = _Parser(allow_abbrev=False, add_help=False)
    serve.add_arguments(parser)
    args, others = parser.parse_known_args(words)
    settings = flags.settings_from(args, gpus)
    if settings.stages and args.world_size:
        raise P2PError("--stages is for one machine, and this replica has a stage on each node.")
    given = dict(settings.engine_args)
    if others:
        with Front(Start(others, None)) as front:
            given |= front.engine_options()
    stages = settings.stages or settings.world_size
    settings = settings.model_copy(update={"engine_args": given, "world_size": stages})

    engine, visible = settings.engine_options, [str(index) for index in range(gpus)]
    options.check_options(engine, stages)
    drafting = settings.speculate, settings.draft_model, settings.draft_tokens
    speculation.asked_for(engine, *drafting, stages)
    if settings.stages:
        devices.share_out(stages, visible, [0], options.workers(engine))
    else:
        devices.pick(visible, None, options.workers(engine))
    if _is_here(settings):
        find_source(settings, 0)


def _is_here(settings: Settings) -> bool:
    """Nodes may have folders that this machine lacks, or download the model themselves."""
    try:
        cache = settings.download_dir
        locate(settings.model, 0, settings.world_size, revision=settings.revision, cache_dir=cache)
    except P2PError:
        return Path(settings.model).expanduser().is_dir()
    return True


if __name__ == "__main__":
    try:
        check(sys.argv[2:], int(sys.argv[1]))
    except P2PError as error:
        sys.exit(" ".join(str(error).split()))
