"""`p2p pool remove`"""

import argparse

from p2p.cli.pool import add_pool_flag, home_from
from p2p.errors import P2PError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It also revokes the invitation, with which that member could come back."
    parser.add_argument("member", metavar="NAME", help="as `p2p pool status` shows it")
    parser.add_argument("--undo", action="store_true", help="let it join again")
    add_pool_flag(parser)


def run(args: argparse.Namespace) -> None:
    home = home_from(args)
    home.led()
    with home.editing() as record:
        source = record.removed if args.undo else record.members
        node = next((node for node, name in source.items() if name == args.member), None)
        if node is None:
            kind = "removed member" if args.undo else "member other than its leader"
            known = f" It has {', '.join(list(source.values())[-50:])}." if source else ""
            raise P2PError(f"the pool has no {kind} named {args.member[:100]!r}.{known}")
        if args.undo:
            record.members[node] = source.pop(node)
        else:
            record.remove(node)
    if args.undo:
        print(f"{args.member} may join again.")
        return
    record.write_invitation()
    where = f"is in {record.invite_file}" if record.invite_file else "`p2p pool invite` prints"
    print(
        f"Removed {args.member}. Others stay, and newcomers need the new invitation, which {where}."
    )
