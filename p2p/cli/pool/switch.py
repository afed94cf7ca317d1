"""`p2p pool switch`"""

import argparse
from pathlib import Path

from p2p.cli import flags
from p2p.cli.pool import add_pool_flag, home_from
from p2p.errors import P2PError
from p2p.node.pool.home import Switch
from p2p.node.pool.model import read_whole_model, sizes_of
from p2p.planning.pool import PoolPlacer
from p2p.protocol.pool_messages import Catalog, Machine, Presence
from p2p.protocol.standing import Member
from p2p.protocol.status import MemberStatus
from p2p.settings import load_settings
from p2p.shards.store import Cache

_ANY = 2**59


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Running requests finish first. The leader's other flags stay as they are."
    parser.add_argument("model", metavar="MODEL", help="a whole model, in a folder or on the Hub")
    parser.add_argument("--force", action="store_true", help="even if it must wait for more memory")
    for name in ("revision", "download_dir"):
        flags.add_flag(parser, name)
    add_pool_flag(parser)


def run(args: argparse.Namespace) -> None:
    home, settings = home_from(args), load_settings(vars(args))
    home.led()
    if (status := home.status()) is None or not status.can_switch:
        raise P2PError(f"no `p2p serve --invite` leads the pool {home.name!r}. Start one.")
    checkpoint = read_whole_model(
        settings.model, settings.revision, Cache.at(settings.download_dir)
    )
    model, length = sizes_of(checkpoint, status.dtype, status.max_model_len)
    if model.context and length > model.context:
        raise P2PError(
            f"the leader runs with --max-model-len {length}, and {args.model} takes "
            f"{model.context} tokens at most. Start the leader again with this model."
        )
    placer = PoolPlacer(model, Catalog("", "", 0, [], None, {}, None, "exact"), "", length)
    members = {each.id: _member(each) for each in status.members if each.devices}
    if not args.force and not placer.best(members, 1):
        lack = placer.lack(members).replace("Waiting for", "It would wait for")
        raise P2PError(f"{args.model} does not fit the pool, which goes on. {lack} --force waits.")
    folder = Path(settings.model).expanduser()
    with home.editing() as record:
        name = str(folder.absolute()) if folder.is_dir() else settings.model
        record.switch = Switch(name, settings.revision)
    print(f"Switching to {args.model}. `p2p pool status` shows how it goes.")


def _member(status: MemberStatus) -> Member:
    machines = tuple(
        Machine(
            d.name,
            d.is_cpu,
            d.count,
            d.usable_bytes,
            d.offered_bytes,
            d.bytes_per_s,
            d.flops,
            d.flops,
        )
        for d in status.devices
    )
    return Member(status.name, presence=Presence("", machines=machines, disk_bytes=_ANY))
