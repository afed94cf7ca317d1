"""The node of a pool's leader: it lets members in, and does as PoolLeader says."""

import hmac
import itertools
import logging
import os
import random
import re
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import msgspec

from p2p.errors import P2PError
from p2p.node import exits
from p2p.node.fork_server import ForkServer
from p2p.node.node import TICK_S
from p2p.node.pool import auditor, view
from p2p.node.pool.home import Home, Placed, Record
from p2p.node.pool.leading import Leading
from p2p.node.pool.member import STRANGER, PoolNode, own_version
from p2p.planning.pool import PoolPlacer
from p2p.protocol import evidence
from p2p.protocol import pool_messages as pool
from p2p.protocol.actions import SCHEDULER, Action, Expel, Judge, Say
from p2p.protocol.audit_messages import Batch, Rows, Settle, Trace
from p2p.protocol.audits import Audits
from p2p.protocol.messages import Abort, Message, Plan, Stage, Step
from p2p.protocol.pool_leader import PoolLeader
from p2p.protocol.state import cleaned
from p2p.protocol.status import Change
from p2p.shards.cpu_limits import what_needs_a_gpu
from p2p.transport.door import Knock

log = logging.getLogger(__name__)

_REMEMBERED = 1024  # members
_CHANGES_SHOWN = 30
_STATUS_EVERY_S = 2  # at least
_RESTS = 9  # times as long as it worked, for an auditor that must download the model each time

_PORTS = range(20000, 32768)


class LeaderNode(PoolNode):
    def __init__(self, leading: Leading, forks: ForkServer, scheduler: socket.socket) -> None:
        settings, shared, record = leading.settings, leading.shared, leading.record
        links = settings.pool_link_options(None)
        links = replace(links, port=links.port or record.port or _free_port())
        super().__init__(settings, len(leading.shares), forks, links, record.key, None)
        self._scheduler_end, self._sources = scheduler, shared.sources
        self._leading, self._home, self._record = leading, Home(settings.pool), record
        self._link_options, self._catalog = links, shared.catalog
        self._read_at = 0  # the record's time of change
        self._changes: deque[Change] = deque(maxlen=_CHANGES_SHOWN)
        self._shown, self._writer = (b"", 0.0), ThreadPoolExecutor(1, "p2p-status")
        self._listed: dict[str, pool.Entry] = {}
        self._saved = [
            Stage(each.node, each.layers, False, each.device, each.kv_bytes)
            for each in record.stages
        ]
        self._crew.is_halved = leading.is_halved
        self._placer = PoolPlacer(shared.sizes, shared.catalog, self._mesh.id, shared.max_model_len)
        self._placer.keeps_ends, self._placer.is_halved = not settings.share_text, leading.is_halved
        self._placer.lengths = leading.load.prompt_tokens, leading.load.output_tokens
        self._state = self._pool = PoolLeader(
            self._mesh.id,
            self._placer,
            tuple(self._saved) if record.catalog == shared.catalog.id else (),
            leading.load.requests,
            leading.is_lasting,
            settings.patience_s,
            first_epoch=1 + secrets.randbits(48),  # so that no two leaders use the same
        )
        is_wide = settings.engine_options.get("dtype") in ("float32", "float")
        row_bytes = int(shared.sizes.activation_bytes(int8=False)) * (1 + is_wide)
        self._audits = Audits(
            settings.audited_share, row_bytes, shared.sizes.has_experts, self.name_of
        )
        if settings.audited_share and (need := what_needs_a_gpu(shared.sizes.config.whole)):
            self._do(self._audits.could_not_judge(f"they run on a CPU, and {need} needs a GPU."))
        elif settings.audited_share:
            self._pool.kept_tokens = evidence.kept_tokens(row_bytes)
            if not shared.is_here:
                log.info(
                    "audits will download the members' layers too. --audit-rate 0 spares that."
                )

    def _start(self) -> None:
        self._do(self._member.linked())
        self.linked(self._mesh.id)

    def _meet(self) -> None:
        settings, links = self._settings, self._link_options
        self._mesh.open(settings.advertise)
        self._measure()
        has_relay, me = self._mesh.reach_relay()
        if not has_relay:
            log.warning(
                "no relay has answered yet, so only members that can reach this machine can join."
            )
        with self._home.editing() as record:
            record.id, record.port, record.relay_mode = me.id, links.port, links.relay_mode
            record.addresses, record.relay = self._addresses(me), me.relay
            record.invite_file = str(file.absolute()) if (file := settings.invite_file) else None
            record.write_invitation()
        if record.invite_file:
            log.info("on another machine, run: p2p join --invite-file %s", record.invite_file)
        else:
            log.info("on another machine, run `p2p join` with this invitation. Keep it private.")
            with suppress(OSError):
                os.write(self._leading.printed_to, f"{record.invitation}\n".encode())
        os.close(self._leading.printed_to)

    # Admission.

    def objection(self, caller: str, knock: Knock) -> str | None:
        members = self._pool.members
        if knock.purpose != "member":
            is_member = knock.purpose == "side" and caller in members and members[caller].is_linked
            return None if is_member else STRANGER
        record = self._look_at_record()
        if caller in record.removed:
            return "the leader has removed this machine from the pool."
        if caller not in record.members and not hmac.compare_digest(knock.secret, record.secret):
            return "this invitation has been revoked. Ask the pool's leader for the new one."
        if knock.version != own_version():
            log.warning("%s cannot join with %s", cleaned(knock.name), cleaned(knock.version))
            return (
                f"the leader runs {own_version()}, and this machine {knock.version}. Install the "
                "leader's version here."
            )
        if (
            sum(each.is_linked for node, each in members.items() if node != caller)
            >= pool.MAX_MEMBERS
        ):
            return f"the pool has {pool.MAX_MEMBERS} members, which is the limit."
        if knock.number == 0:
            with self._editing() as record:
                record.members.pop(caller, None)
                record.members[caller] = self._free_name(knock.name, record)
                record.members = dict(list(record.members.items())[-_REMEMBERED:])
        return None

    def _free_name(self, asked: str, record: Record) -> str:
        stem = re.sub(r"[^\w.-]+", "-", asked)[:64].strip("-") or "member"
        taken = {self._settings.machine_name, *record.members.values(), *record.removed.values()}
        names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        return next(name for name in names if name not in taken)

    def name_of(self, node: str) -> str:
        if node == self._mesh.id:
            return self._settings.machine_name
        return self._record.members.get(node) or self._record.removed.get(node, node[:10])

    def _look_at_record(self) -> Record:
        """`p2p pool` may have changed it."""
        with suppress(OSError, P2PError):
            if (changed_at := self._home.record_file.stat().st_mtime_ns) != self._read_at:
                self._record, self._read_at = self._home.read() or self._record, changed_at
        return self._record

    @contextmanager
    def _editing(self) -> Iterator[Record]:
        """A full disk must not stop the pool."""
        is_edited = False
        try:
            with self._home.editing() as self._record:
                is_edited = True
                yield self._record
        except P2PError as error:
            log.warning("%s", error)
            if not is_edited:
                yield self._record

    # Events.

    def linked(self, node: str) -> None:
        self._do(self._pool.linked(node, self.name_of(node)))
        self._post(node, self._catalog)
        self._list_members(also_to=node)

    def unlinked(self, node: str, reason: str) -> None:
        self._do(self._pool.unlinked(node, reason))
        self._list_members()

    def _receive(self, sender: str, message: Message) -> None:
        if isinstance(message, Rows):
            self._do(self._audits.handed(sender, message))
        elif isinstance(message, Trace) and sender == SCHEDULER:
            self._do(self._audits.ended(message))
        elif isinstance(message, Settle) and sender == SCHEDULER:
            self._do(self._audits.settle())
        else:
            super()._receive(sender, message)

    def _signed(self, plan: Plan, stage: int, step: Step) -> None:
        if stage == 1:
            self._audits.sent(step.number, evidence.weight(step), plan.kept_tokens)

    def _tick(self) -> None:
        super()._tick()
        for node in self._look_at_record().removed:
            self._do(self._pool.remove(node))
            self._mesh.drop(node)
        self._do(self._pool.tick(TICK_S))
        self._do(self._audits.tick(TICK_S))
        if self._pool.lack and (reason := self._placer.cannot_keep_ends(self._pool.members)):
            self._leave(P2PError(reason))
        self._list_members()
        self._show()
        if self._pool.is_ready and list(stages := self._pool.former) != self._saved:
            self._saved = list(stages)
            with self._editing() as record:
                record.catalog = self._catalog.id
                record.stages = [Placed(s.node, s.layers, s.device, s.kv_bytes) for s in stages]

    def _farewell(self, error: BaseException) -> Abort:
        return exits.farewell(0, error)

    # Actions.

    def _do(self, actions: Iterable[Action]) -> None:
        actions = list(actions)
        self._changes += (
            Change(time.time(), a.text, a.is_warning) for a in actions if isinstance(a, Say)
        )
        super()._do(actions)

    def _act(self, action: Action) -> None:
        match action:
            case Judge():
                given = self._leading.shared, self._settings, self._pool.calls[0]
                batch = auditor.batch_of(*given, self._is_cpu, action)
                threading.Thread(target=self._judge, args=(batch,), daemon=True).start()
            case Expel(node):
                with self._editing() as record:
                    record.remove(node)
                    record.write_invitation()
                self._do(self._pool.remove(node, ", since it failed two audits"))
                self._do(
                    [Say("the invitation is revoked. `p2p pool invite` prints the new one", False)]
                )
            case _:
                super()._act(action)

    def _judge(self, batch: Batch) -> None:
        assert self._stock is not None
        began, weights = time.monotonic(), sum(part.size for part in self._catalog.parts)
        rests = _RESTS * (self._disk[1] < weights)
        try:
            verdicts = auditor.judge(self._crew, self._stock, batch)
            outcome = partial(self._audits.judged, verdicts, rests * (time.monotonic() - began))
        except P2PError as error:
            outcome = partial(self._audits.could_not_judge, str(error))
        self._on_the_loop(lambda: None if self._pool.has_ended else self._do(outcome()))

    def _is_cpu(self, node: str, device: int) -> bool:
        presence = self._pool.members[node].presence if node in self._pool.members else None
        return any(each.is_cpu for each in ((presence and presence.machines) or ())[device:][:1])

    def _post(self, to: str, message: Message) -> None:
        """Within this node, the member hears at once, and the leader when it is done speaking."""
        if to == SCHEDULER and isinstance(message, Plan):
            self._audits.planned(message)
        if to != self._mesh.id:
            super()._post(to, message)
        elif isinstance(message, pool.Presence | pool.Failure | pool.Broken | Rows):
            self._mesh.loop.call_soon(self._receive, to, message)
        else:
            self._do(self._member.receive(to, message))

    def _list_members(self, also_to: str | None = None) -> None:
        entries = {}
        for node, member in self._pool.members.items():
            if member.is_linked:
                presence, link = member.presence or pool.Presence(""), self._mesh.status(node)
                seen = [link.address] if link and link.address else []
                addresses = tuple(dict.fromkeys([*seen, *presence.place.addresses]))[:32]
                count = len(self._catalog.parts)
                bits = sum(1 << number for number in presence.parts if number < count)
                place = pool.Place(addresses, presence.place.relay)
                entries[node] = pool.Entry(
                    member.name, place, bits.to_bytes(count // 8 + 1, "little")
                )
        for node in self._listed.keys() - entries.keys():
            self._do(self._audits.unlinked(node))
        told = entries if entries != self._listed else [also_to] if also_to else []
        self._listed = entries
        for node in told:
            self._post(node, pool.Directory(entries))

    def _show(self) -> None:
        status = view.status(
            self._pool, self._audits, self._leading, self._mesh.status, list(self._changes)
        )
        text = msgspec.json.encode(status)
        if text != self._shown[0] or time.monotonic() - self._shown[1] > _STATUS_EVERY_S:
            self._shown, status.at = (text, time.monotonic()), time.time()
            self._writer.submit(view.write, self._home.status_file, status)


def _free_port() -> int:
    """Below those that the kernel hands out, which another program could get between two runs."""
    for port in random.sample(_PORTS, 100):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(("", port))
            return port
    raise P2PError(f"no UDP port from {_PORTS[0]} to {_PORTS[-1]} is free. Set IROH_PORT.")
