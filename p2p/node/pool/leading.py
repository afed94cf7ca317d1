"""What a command that leads a pool has ready before its node starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from p2p.errors import P2PError
from p2p.machine import devices
from p2p.machine.devices import Share
from p2p.node.pool.home import Home, Record
from p2p.node.pool.model import Shared, share
from p2p.planning.throughput import Load
from p2p.protocol import options
from p2p.protocol.pool_messages import MAX_DEVICES
from p2p.settings import Settings

_FOR_FIXED_RANKS = ("stages", "layers", "iroh_peer_id", "rendezvous", "roster")


@dataclass(frozen=True)
class Leading:
    settings: Settings
    shared: Shared
    record: Record
    shares: list[Share]
    is_halved: bool  # whether those are the two halves of one device
    load: Load  # to plan for at first
    is_lasting: bool  # whether members are to wait for it after its end, as for a server
    printed_to: int  # the file that the invitation goes to. The node closes it


def shares_of(settings: Settings) -> list[Share]:
    """Each GPU by itself, or in groups for tensor parallelism; with none, the CPU."""
    gpus, size = devices.visible_gpus(), options.workers(settings.engine_options)
    if settings.memory == 0:
        return []
    groups = range(min(max(len(gpus) // size, 1), MAX_DEVICES))
    return [devices.pick(gpus, group, size) for group in groups]


@contextmanager
def leading(settings: Settings, load: Load, is_lasting: bool, file: int) -> Iterator[Leading]:
    for name in _FOR_FIXED_RANKS:
        if getattr(settings, name):
            flag = "--" + name.replace("_", "-")
            raise P2PError(f"a pool places the layers itself. Leave out {flag}, or --invite.")
    if settings.world_size > 1:
        raise P2PError("a pool has no ranks. Unset RANK and WORLD_SIZE, or leave out --invite.")
    if settings.share_text and settings.audit_rate and "audit_rate" in settings.model_fields_set:
        raise P2PError(
            "audits need the leader to hold the first and last layers. Leave out --share-text, or "
            "--audit-rate."
        )
    # A member that joins later could not follow such a cache's growth.
    engine_args = settings.engine_args | {"enable_extensible_kv_cache": False}
    settings = settings.model_copy(update={"engine_args": engine_args})
    home = Home(settings.pool)
    with home.leading():
        with home.editing() as record:
            record.switch = None
        shared, shares = share(settings), shares_of(settings)
        if not (settings.share_text or shares):
            raise P2PError(
                "with --memory 0 the leader cannot hold the model's first and last layers. Pass "
                "--share-text to let members hold them, and so read every request."
            )
        # A device runs one worker, so a lone one that is to hold both ends counts as two.
        is_halved = not settings.share_text and len(shares) == 1
        shares *= 1 + is_halved
        with os.fdopen(os.dup(file), "wb") as printed_to:
            yield Leading(
                settings,
                shared,
                record,
                shares,
                is_halved,
                load,
                is_lasting,
                printed_to.fileno(),
            )
