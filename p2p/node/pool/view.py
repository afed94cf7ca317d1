"""A pool's status, as its page and `p2p pool status` show it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from p2p.node.pool.leading import Leading
from p2p.protocol.audits import Audits
from p2p.protocol.messages import holds
from p2p.protocol.pool_leader import PoolLeader
from p2p.protocol.pool_messages import Presence
from p2p.protocol.state import cleaned
from p2p.protocol.status import Change, DeviceStatus, MemberStatus, PoolState, PoolStatus, Role
from p2p.transport.link import LinkStatus


def status(
    pool: PoolLeader,
    audits: Audits,
    leading: Leading,
    link_with: Callable[[str], LinkStatus | None],
    changes: list[Change],
) -> PoolStatus:
    state: PoolState = "loading" if pool.plan else "preparing" if pool.target else "waiting"
    order = [stage.node for stage in (pool.plan.stages if pool.plan else pool.target or ())]
    linked = [node for node, member in pool.members.items() if member.is_linked]
    linked.sort(key=lambda node: order.index(node) if node in order else len(order))
    given = leading.settings.engine_options
    return PoolStatus(
        model=leading.shared.catalog.name,
        state="ready" if pool.is_ready else state,
        reason=pool.lack or pool.why,
        members=[_member(pool, audits, node, link_with(node)) for node in linked],
        changes=changes,
        plans=pool.plans,
        can_switch=leading.is_lasting,
        dtype=given.get("dtype"),
        max_model_len=given.get("max_model_len"),
        audit_rate=leading.settings.audited_share,
        audit_problem=audits.problem,
        expelled=audits.expelled,
    )


def _member(pool: PoolLeader, audits: Audits, node: str, link: LinkStatus | None) -> MemberStatus:
    member = pool.members[node]
    presence = member.presence or Presence("", doing="joining")
    held, coming = (
        [(hold.start, hold.stop - 1) for holder, hold in holds(stages or ()) if holder == node]
        for stages in (pool.plan and pool.plan.stages, pool.target)
    )
    problem = presence.problem
    if resting_s := member.resting_s(pool.now_s):
        problem = f"left out for {resting_s:.0f} s, after repeated faults. {member.last_fault}"
    role: Role = "stage" if held else "preparing" if coming else "spare"
    names = {other: each.name for other, each in pool.members.items() if each.is_linked}
    return MemberStatus(
        name=member.name,
        id=node,
        is_leader=node == pool.me,
        role="leaving" if presence.is_leaving else "unusable" if problem and not held else role,
        layers=held,
        next_layers=coming if coming != held else [],
        devices=[
            DeviceStatus(
                cleaned(each.name),
                each.is_cpu,
                each.count,
                each.usable_bytes,
                each.offered_bytes,
                each.bytes_per_s,
                each.flops,
            )
            for each in presence.machines or ()
        ],
        doing=cleaned(presence.doing),
        done_bytes=presence.done_bytes,
        total_bytes=presence.total_bytes,
        fetched_bytes=presence.fetched_bytes,
        problem=cleaned(problem),
        path=("direct" if link.direct else "relayed") if link else None,
        rtt_s=round(link.rtt_s, 3) if link else None,
        paths={
            names[other]: "down" if path.rtt_s is None else "direct" if path.direct else "relayed"
            for other, path in presence.paths.items()
            if other in names and pool.me not in (node, other)
        },
        audits=msgspec.structs.replace(audits.counts[node]),
        is_suspect=audits.is_suspect(node),
    )


def write(path: Path, shown: PoolStatus) -> None:
    """It is soon written again, so it is not synced."""
    draft = path.with_name(f".{shown.at}.tmp")
    with suppress(OSError):
        try:
            draft.write_bytes(msgspec.json.encode(shown))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
