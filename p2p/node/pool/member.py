"""The node of a pool's member: it measures itself, tells the leader, and does as it is told."""

import logging
import math
import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from msgspec.structs import replace

from p2p.errors import P2PError
from p2p.node.fork_server import ForkServer
from p2p.node.node import TICK_S, Node
from p2p.node.pool.crew import Crew
from p2p.node.pool.narrator import Narrator
from p2p.node.pool.records import Records
from p2p.node.pool.stock import Stock
from p2p.node.pool.suppliers import DATA, ERROR, Suppliers
from p2p.node.pool.survey import Survey
from p2p.protocol import evidence, messages, options
from p2p.protocol import pool_messages as pool
from p2p.protocol.actions import Action, Heed
from p2p.protocol.audit_messages import Receipt, WantRows
from p2p.protocol.messages import Abort, Header, Message, Plan, ProtocolError, Step, holds
from p2p.protocol.pool_member import PoolMember
from p2p.protocol.state import cleaned
from p2p.settings import Settings
from p2p.shards.part_cache import PartCache
from p2p.shards.parts import Source
from p2p.shards.store import Cache
from p2p.transport.door import Knock
from p2p.transport.invitation import Invitation
from p2p.transport.link import LinkStatus
from p2p.transport.options import LinkOptions
from p2p.transport.peers import Peer
from p2p.transport.pool_mesh import PoolMesh

log = logging.getLogger(__name__)

STRANGER = "this node takes no calls from strangers."
_ECHO_S = 0.5  # a launcher may pass on a signal that its whole group also got
_DISK_EVERY_S = 30


def own_version() -> str:
    """What every node of a pool must have alike."""
    engine = version("vllm").partition("+")[0]
    return f"p2p-vllm {version('p2p-vllm')} (protocol {messages.PROTOCOL_VERSION}, vLLM {engine})"


class PoolNode(Node):
    """What the leader's node does too."""

    def __init__(
        self,
        settings: Settings,
        devices: int,
        forks: ForkServer,
        links: LinkOptions,
        secret: bytes,
        leader: str | None,
    ) -> None:
        self._links = self._mesh = PoolMesh(links, secret, self)
        super().__init__(forks)
        self._settings, self._devices, self._leader = settings, devices, leader or self._mesh.id
        self._state = self._member = PoolMember(self._mesh.id, self._leader, settings.patience_s)
        self._crew = Crew(settings, forks, partial(self.take, self._mesh.id), self._worker_ended)
        changed = partial(self._on_the_loop, self._muster)
        self._survey, self._narrator = Survey(self._mesh.sides.ask, changed), Narrator()
        self._cache = Cache.at(settings.download_dir)
        self._parts = PartCache(self._cache, settings.cache_bytes)
        self._notary, self._records = evidence.Notary(secret), Records(self._cache.own)
        self._sources: list[Source] | None = None  # the leader's
        self._stock: Stock | None = None
        self._directory: dict[str, pool.Entry] = {}
        self._machines: tuple[pool.Machine, ...] | None = None
        self._told: pool.Presence | None = None  # None until the leader has given its catalog
        self._objection = ""  # to the model
        self._disk = -math.inf, 0  # when it was looked at, and its room
        self._is_leaving = False
        self._advertised: set[str] = set()

    def _measure(self) -> None:
        def measure() -> None:
            try:
                self._machines = self._crew.measure(self._devices)
                self._on_the_loop(self._narrator.offers, self._machines)
                self._on_the_loop(self._muster)
            except P2PError as error:
                self._on_the_loop(self._leave, error)

        threading.Thread(target=measure, name="p2p-measure", daemon=True).start()

    # Events.

    @abstractmethod
    def linked(self, node: str) -> None: ...

    @abstractmethod
    def unlinked(self, node: str, reason: str) -> None: ...

    def objection(self, caller: str, knock: Knock) -> str | None:
        return None if knock.purpose != "member" and caller in self._directory else STRANGER

    def name_of(self, node: str) -> str:
        entry = self._directory.get(node)
        return "the leader" if node == self._leader else cleaned(entry.name) if entry else node[:10]

    def answer(self, question: bytes) -> bytes:
        try:
            if not isinstance(want := messages.decode(question), pool.Want):
                raise ProtocolError("that is no question")
            if want.part is None or self._stock is None:
                return DATA + bytes(want.size * (want.part is None))
            return DATA + self._stock.read(want)
        except (P2PError, OSError, KeyError) as error:
            level = logging.WARNING if self._sources else logging.DEBUG
            log.log(level, "cannot give a member its weights: %s", error)
            return ERROR + b"it cannot read them, and its log says why"

    def _worker_ended(self, hold: pool.Hold, abort: Abort) -> None:
        if self._leader != self._mesh.id and abort.kind != "left":
            log.warning("the worker for %s has ended: %s", hold, abort.reason)
        self._tell()
        self._do(self._member.worker_ended(hold, abort))

    def _pass(self, sender: str, header: Header, frame: memoryview, to: str | int | None) -> None:
        plan, stage = self._state.plan, header.stage
        if to is None or not (header.kind is Step and stage and plan and plan.kept_tokens):
            return super()._pass(sender, header, frame, to)
        me, keeper = self._mesh.id, evidence.keeper(plan, stage)
        if keeper == self._leader != me:
            return super()._pass(sender, header, frame, to)
        if sender == me:
            receipt = self._notary.sign(plan, stage, step := messages.decode(frame))
            self._signed(plan, stage, step)
            parts = messages.encode(step, header.epoch, stage)
            if isinstance(to, str):
                self._send(to, parts)
            else:
                super()._pass(sender, header, memoryview(b"".join(parts)), to)
        else:  # Whatever comes of it must pass here, so the worker need not wait for the check.
            super()._pass(sender, header, frame, to)
            receipt = self._notary.check(plan, stage, step := messages.decode(frame))
        if keeper == me:
            self._keep(plan, stage, step, receipt)

    def _keep(self, plan: Plan, stage: int, step: Step, receipt: Receipt) -> None:
        try:
            self._records.keep(plan, stage, step, receipt)
        except P2PError as error:
            self._leave(error)

    def _signed(self, plan: Plan, stage: int, step: Step) -> None:
        pass

    def _dropped(self) -> None:
        """A worker that loads before it is in a plan answers to no one."""
        self._tell()

    def _tick(self) -> None:
        for worker in list(self._crew.workers.values()):
            worker.tick(TICK_S)
        self._do(self._member.tick(TICK_S))
        self._muster(with_progress=True)

    def _muster(self, with_progress: bool = False) -> None:
        if self._stock and not self._member.has_ended:
            others = sorted(self._directory.keys() - {self._mesh.id}, key=self._leader.__ne__)
            self._survey.cover(others)
            self._crew.muster(self._stock)
            self._tell(with_progress)

    # Actions.

    def _act(self, action: Action) -> None:
        assert isinstance(action, Heed)
        try:
            self._heed(action.message)
        except ProtocolError as error:
            self._do(self._member.garbled(self._leader, str(error)))

    def _heed(self, message: Message) -> None:
        match message:
            case pool.Catalog():
                self._take_catalog(message)
            case pool.Directory(members):
                self._take_directory(members)
            case pool.Orders() if self._stock:
                self._check(message, self._stock.catalog)
                self._crew.follow(message, self._stock)
                self._mesh.pass_steps_to(message.next_nodes)
                self._narrator.role(
                    message.role, self._stock.catalog, self._leader == self._mesh.id
                )
            case WantRows():
                return self._post(self._leader, self._records.rows(message))
            case Plan(_, stages):
                own = {n: h for n, (node, h) in enumerate(holds(stages)) if node == self._mesh.id}
                self._workers = {n: w for n, h in own.items() if (w := self._crew.workers.get(h))}
                for number in own.keys() - self._workers.keys():
                    self._worker_ended(own[number], Abort("rank 0 has no worker yet.", "left"))
        self._muster()

    def _check(self, orders: pool.Orders, catalog: pool.Catalog) -> None:
        for hold in (*orders.run, *orders.fetch):
            if (
                hold.device >= len(self._machines or ())
                or not hold.start < hold.stop <= catalog.num_layers
            ):
                raise ProtocolError("orders for a device or layers that there are not.")
        kinds = {messages.header_of(call).kind for call in orders.calls}
        if kinds - {messages.Call} or max(orders.stock, default=-1) >= len(catalog.parts):
            raise ProtocolError("bad orders.")

    def _take_catalog(self, catalog: pool.Catalog) -> None:
        if self._stock and self._stock.catalog.id != catalog.id:
            self._crew.dismiss()
        if not self._stock or self._stock.catalog != catalog:
            if self._stock:
                self._stock.close()
            ask = self._mesh.sides.ask
            suppliers = Suppliers(
                catalog, self._leader, self._cache, ask, self._holders, self._sources
            )
            changed = partial(self._on_the_loop, self._muster)
            self._stock = Stock(catalog, self._parts, suppliers, changed)
        self._crew.orders = replace(self._crew.orders, number=0, calls=())  # a new leader's count
        self._told, self._objection = pool.Presence(""), ""
        try:
            options.taken(self._settings.engine_options, catalog.options)
            has_code = any(part.name.endswith(".py") for part in catalog.parts)
            if has_code and not self._settings.trust_remote_code:
                raise P2PError(
                    "this model runs code of its own, which would come from the leader. If you "
                    "trust both, join with --trust-remote-code."
                )
        except (P2PError, ValueError) as error:
            self._objection = str(error)

    def _take_directory(self, members: dict[str, pool.Entry]) -> None:
        mesh, self._directory = self._mesh, members
        for node in mesh.peers.keys() - members.keys() - {self._leader}:
            mesh.forget(node)
        for node, entry in members.items():
            if node != self._leader:  # which is where the invitation says
                mesh.peers[node] = Peer(node, entry.place.addresses, entry.place.relay)
        # Behind a router, the leader has seen the address that leads here.
        seen, known = mesh.peers.pop(mesh.id, None), mesh.describe()
        for address in (
            {*seen.addresses} - {*known.addresses} - self._advertised if seen and known else ()
        ):
            self._advertised.add(address)
            mesh.advertise(address)

    def _holders(self, part: int) -> dict[str, str]:
        """On any thread."""
        paths, (byte, bit) = self._survey.paths, divmod(part, 8)
        rates = {
            node: path.bytes_per_s or 0
            for node, entry in self._directory.items()
            if (path := paths.get(node)) and path.rtt_s is not None
            if int.from_bytes(entry.parts[byte : byte + 1]) >> bit & 1
        }
        return {node: self.name_of(node) for node in sorted(rates, key=lambda node: -rates[node])}

    def _tell(self, with_progress: bool = False) -> None:
        if self._told is None or self._stock is None or (me := self._mesh.describe()) is None:
            return
        crew, stock, told = self._crew, self._stock, self._told
        if time.monotonic() - self._disk[0] > _DISK_EVERY_S:
            self._disk = time.monotonic(), self._disk_bytes(stock)
        knows_the_way = self._leader in (me.id, *self._survey.paths)
        presence = replace(
            told,
            catalog=stock.catalog.id,
            place=pool.Place(self._addresses(me), me.relay),
            machines=self._machines if knows_the_way else None,
            disk_bytes=self._disk[1],
            paths=self._survey.paths,
            running=tuple(crew.workers),
            obeyed=crew.orders.number if crew.has_obeyed(stock) else told.obeyed,
            is_leaving=self._is_leaving,
            problem=(self._objection or stock.problem)[:2000],
            complaint=stock.complaint,
        )
        if with_progress or presence != told:
            done, total = stock.progress()
            loading = [hold for hold, worker in crew.workers.items() if worker.is_loading]
            doing = f"loading {loading[0]}" if loading else "downloading" * bool(total)
            presence.doing = "measuring" if presence.machines is None else doing
            presence.done_bytes, presence.total_bytes = done, total
            presence.parts, presence.fetched_bytes = stock.held, stock.fetched_bytes
            self._narrator.presence(presence, told, self._leader == me.id)
        if presence != told:
            self._told = presence
            self._post(self._leader, presence)

    def _addresses(self, me: Peer) -> tuple[str, ...]:
        advertised = [self._settings.advertise] if self._settings.advertise else []
        return tuple(dict.fromkeys([*advertised, *me.addresses]))[:31]

    def _disk_bytes(self, stock: Stock) -> int:
        return self._parts.capacity() + sum(
            stock.catalog.parts[n].size for n in stock.suppliers.local
        )

    def _send_to(self, node: str, parts: Sequence[bytes | memoryview]) -> None:
        self._mesh.send(node, parts)

    def _link_status(self, node: str) -> LinkStatus | None:
        return self._mesh.status(node)

    def _end_workers(self) -> None:
        self._crew.dismiss()
        self._ending_workers += self._crew.ending
        self._narrator.close()
        if self._stock:
            self._stock.close()


class MemberNode(PoolNode):
    def __init__(
        self,
        settings: Settings,
        devices: int,
        forks: ForkServer,
        links: LinkOptions,
        secret: bytes,
        invitation: Invitation,
    ) -> None:
        leader = Peer(invitation.key.hex(), invitation.addresses, invitation.relay)
        super().__init__(settings, devices, forks, links, secret, leader.id)
        self._mesh.peers[leader.id] = leader
        self._knock = Knock("member", own_version(), settings.machine_name, invitation.secret)

    def _meet(self) -> None:
        self._mesh.open(self._settings.advertise)
        self._on_the_loop(self._call_leader)
        self._measure()
        asked_at = math.inf
        while not self._is_over.is_set():
            try:
                self._is_over.wait()
            except KeyboardInterrupt:
                if time.monotonic() - asked_at > _ECHO_S:
                    raise
                asked_at = min(asked_at, time.monotonic())
                self._on_the_loop(self._ask_to_leave)

    def linked(self, node: str) -> None:
        log.info("joined the pool")
        self._do(self._member.linked())

    def unlinked(self, node: str, reason: str) -> None:
        if node == self._leader:
            self._told, self._directory = None, {}
            if self._is_leaving:
                return self._do(self._member.receive(node, pool.Dismissal(None)))
            self._call_leader()
        self._do(self._member.unlinked(node, reason))

    def _call_leader(self) -> None:
        refused = lambda error: self._do(self._member.leave(Abort(str(error))))  # noqa: E731
        self._mesh.follow(self._mesh.peers[self._leader], self._knock, refused)

    def _ask_to_leave(self) -> None:
        if self._told is None:
            return self._do(self._member.receive(self._leader, pool.Dismissal(None)))
        if self._workers and self._member.plan and not self._is_leaving:
            log.info("handing this machine's layers over. Ctrl-C again leaves now.")
        self._is_leaving = True
        self._tell()

    def _farewell(self, error: BaseException) -> Abort:
        return Abort(str(error))
