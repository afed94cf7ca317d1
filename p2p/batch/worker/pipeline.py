"""What a worker makes of the flags for its own server: how many replicas, and where."""

import argparse
import re
from dataclasses import dataclass
from typing import NoReturn

from p2p.batch.job import Server
from p2p.deploy.fleet.launchers import places
from p2p.deploy.fleet.launchers.places import Place
from p2p.errors import P2PError
from p2p.protocol import options
from p2p.settings import Settings, load_settings

_SET_BY_US = (
    *("--host", "--port", "--api-key", "--served-model-name", "--url-file", "--rank"),
    "--done-file",
)
_MAX_REPLICAS = 256


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise P2PError(f"{message}.")


@dataclass(frozen=True)
class Pipeline:
    flags: tuple[str, ...]  # for each replica's `p2p serve`
    replicas: int | None  # None: as many as the GPUs hold
    settings: Settings  # those that say where it runs, from any source

    def places(self, node: Place) -> list[Place | None]:
        """One for each replica. A lone one is not confined."""
        least = (self.settings.stages or 1) * options.workers(self.settings.engine_options)
        count = self.replicas or max(1, len(node.gpus) // least)
        if count == 1:
            return [None]
        kind, needed = ("GPUs", count * least) if node.gpus else ("GPUs or cores", count)
        if node.devices < needed:
            each = f", at {least} for each replica" * (needed > count)
            found = f"{node.devices}" if node.gpus else f"no GPU and {node.devices} cores"
            raise P2PError(
                f"data-parallel-size {count} needs {needed} {kind}{each}, but the node has "
                f"{found}. Lower it, or give the job more."
            )
        return [*places.cut(node, count, None)]


def read(how: Server) -> Pipeline:
    """Refuses what could start on no machine."""
    for name in _SET_BY_US:
        if any(flag.partition("=")[0] == name for flag in how.flags):
            raise P2PError(f"leave {name} out: a worker sets it for the server that it starts.")
    if any(re.match("--(lora.modules|enable.lora)", flag) for flag in how.flags):
        raise P2PError(
            "a worker's own server takes no LoRA adapters. Start `p2p serve --lora-modules`, "
            "and give its base URL, with the adapter's name as the model."
        )
    parser = _Parser(allow_abbrev=False, add_help=False)
    parser.add_argument("--data-parallel-size", "--dp", "-dp", default="1")
    own, flags = parser.parse_known_args(how.flags)
    for names in ("--stages", "--tensor-parallel-size -tp", "--invite-file", "--pool", "--config"):
        parser.add_argument(*names.split())
    parser.add_argument("--invite", action=argparse.BooleanOptionalAction)
    given = vars(parser.parse_known_args(flags)[0])
    settings = load_settings(given, given["config"], gpus=0)

    replicas = _count(own.data_parallel_size)
    if how.nodes > 1 and replicas != 1:
        raise P2PError(
            f"data-parallel-size shares out one node, and this server spans {how.nodes}. Give "
            "each node a worker of its own: more inference servers, or a job array."
        )
    if settings.leads_a_pool and (replicas != 1 or how.nodes > 1):
        what = "data-parallel-size" if replicas != 1 else f"a server on {how.nodes} nodes"
        raise P2PError(f"a pool places the layers itself, so --invite does not go with {what}.")
    return Pipeline(tuple(flags), replicas, settings)


def _count(text: str) -> int | None:
    if text == "auto":
        return None
    if not (re.fullmatch("[0-9]{1,3}", text) and 1 <= int(text) <= _MAX_REPLICAS):
        raise P2PError(f"data-parallel-size is {text[:40]!r}. Give 1 to {_MAX_REPLICAS}, or auto.")
    return int(text)
