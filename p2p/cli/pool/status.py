"""`p2p pool status`"""

import argparse
import time

import msgspec

from p2p.cli.pool import add_pool_flag, home_from
from p2p.errors import P2PError
from p2p.protocol.status import OUTCOMES, MemberStatus, PoolStatus
from p2p.shards.files import size_text

_CHANGES_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_pool_flag(parser)


def run(args: argparse.Namespace) -> None:
    home = home_from(args)
    if (status := home.status()) is None:
        names = ", ".join(list(home.led().members.values())[-50:]) or "none"
        raise P2PError(
            f"the leader of the pool {home.name!r} is not running. Its members: {names}."
        )
    print(msgspec.json.encode(status).decode() if args.json else describe(status))


def describe(status: PoolStatus) -> str:
    rows = [
        ("member", "role", "layers", "offers", "link", "audits", ""),
        *map(_row, status.members),
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [f"{status.model}: {status.state}. {status.reason[:1].upper()}{status.reason[1:]}", ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", _auditing(status), ""]
    for change in status.changes[-_CHANGES_SHOWN:]:
        lines.append(f"{time.strftime('%H:%M:%S', time.localtime(change.at))}  {change.text}")
    return "\n".join(lines).rstrip()


def _auditing(status: PoolStatus) -> str:
    if status.audit_problem or not status.audit_rate:
        return f"There are no audits{': ' if status.audit_problem else '.'}{status.audit_problem}"
    share = f"{100 * status.audit_rate:g}%"
    return f"Audits check {share} of requests, and have removed {status.expelled}."


def _row(member: MemberStatus) -> tuple[str, ...]:
    held, coming = (
        ", ".join(f"{first}-{last}" for first, last in ranges)
        for ranges in (member.layers, member.next_layers)
    )
    notes = ["being audited again" * member.is_suspect, member.problem, member.doing]
    if member.total_bytes:
        notes[-1] += f" {size_text(member.done_bytes)} of {size_text(member.total_bytes)}"
    notes += [f"{path} to {name}" for name, path in member.paths.items() if path != "direct"]
    return (
        member.name,
        member.role,
        f"{held} then {coming}".removeprefix(" then ") if coming else held,
        ", ".join(f"{size_text(each.offered_bytes)} ({each.name})" for each in member.devices),
        "leader" if member.is_leader else f"{member.path}, {1000 * (member.rtt_s or 0):.0f} ms",
        ", ".join(f"{n} {name}" for name in OUTCOMES if (n := getattr(member.audits, name))),
        "; ".join(filter(None, notes)),
    )
