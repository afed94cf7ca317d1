"""A pool member's links, which come and go: with the leader, and to whichever stage is next."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from p2p.transport import door
from p2p.transport.door import Door, Knock, Purpose, Refused
from p2p.transport.endpoint import Endpoint
from p2p.transport.identity import id_of
from p2p.transport.link import Connections, Link, LinkStatus, OnFrame, OnLost
from p2p.transport.links import Links
from p2p.transport.options import LinkOptions
from p2p.transport.peers import Peer
from p2p.transport.side_links import SideLinks

log = logging.getLogger(__name__)

REACH_S = 15  # for a member to take a call
_CLOSE_S = 3
_REMIND_S = 60

Parts = Sequence[bytes | memoryview]


class Owner(Protocol):
    """The node. Nodes are named by their ids."""

    def objection(self, caller: str, knock: Knock) -> str | None: ...
    def linked(self, node: str) -> None: ...
    def unlinked(self, node: str, reason: str) -> None: ...
    def take(self, sender: str, frame: memoryview) -> None: ...
    def answer(self, question: bytes) -> bytes: ...
    def name_of(self, node: str) -> str: ...


class PoolMesh(Links):
    """But for `open`, `reach_relay` and `sides.ask`, all of it is for the loop's thread."""

    def __init__(self, options: LinkOptions, secret: bytes, owner: Owner) -> None:
        super().__init__()
        self.id = id_of(secret)
        self.peers: dict[str, Peer] = {}
        self.sides = SideLinks(self.loop, partial(self._open_link, "side"), owner.answer)
        self._options, self._secret, self._owner = options, secret, owner
        self._door: Door | None = None
        self._sending: dict[str, Link] = {}  # between leader and member, or to a next stage
        self._receiving: dict[str, Link] = {}  # from a stage before
        self._dialled: dict[str, list[Parts]] = {}  # what waits for a link to open
        self._lasting: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    def open(self, advertised: str | None) -> None:
        """Take calls."""
        self._submit(self._open(advertised)).result()

    def reach_relay(self) -> tuple[bool, Peer]:
        """Whether one has answered, and where others can reach this node."""
        return self._submit(self._reach_relay()).result()

    def describe(self) -> Peer | None:
        return self._endpoint.describe() if self._endpoint else None

    def advertise(self, address: str) -> None:
        if self._endpoint:
            self._spawn(self._endpoint.advertise(address))

    def follow(self, leader: Peer, knock: Knock, on_refused: Callable[[Refused], None]) -> None:
        """Call the leader until it answers."""
        self._lasting.add(leader.id)
        self._spawn(self._follow(leader, knock, on_refused))

    def send(self, node: str, parts: Parts) -> None:
        if link := self._sending.get(node):
            link.send(parts)
        elif node in self._dialled:
            self._dialled[node].append(parts)

    def status(self, node: str) -> LinkStatus | None:
        return link.status() if (link := self._sending.get(node)) else None

    def pass_steps_to(self, nodes: Collection[str]) -> None:
        for node in self._sending.keys() - self._lasting - set(nodes):
            self.drop(node)
        for node in nodes:
            if link := self._sending.get(node):
                link.keep_windows_open()
            elif node not in self._dialled and node not in self._lasting:
                self._dialled[node] = []
                self._spawn(self._dial(node))

    def drop(self, node: str) -> None:
        """Hang up, after what has been sent. The owner hears no more of it."""
        if link := self._sending.pop(node, None):
            self._spawn(link.close(_CLOSE_S))

    def forget(self, node: str) -> None:
        """It is no member any more."""
        self.peers.pop(node, None)
        self.sides.drop(node)
        if link := self._receiving.pop(node, None):
            self._spawn(link.close(0))

    async def _open(self, advertised: str | None) -> None:
        self._endpoint = endpoint = await Endpoint.bind(self._options, self._secret)
        self._door = Door(endpoint, self._owner.objection, self._let_in)
        await endpoint.advertise(advertised)

    async def _reach_relay(self) -> tuple[bool, Peer]:
        assert self._endpoint is not None
        return await self._endpoint.reach_relay(), self._endpoint.describe()

    async def _follow(
        self, leader: Peer, knock: Knock, on_refused: Callable[[Refused], None]
    ) -> None:
        said_at = self.loop.time() - _REMIND_S

        def note(trouble: str) -> None:
            nonlocal said_at
            if self.loop.time() - said_at > _REMIND_S:
                said_at = self.loop.time()
                log.info("waiting for the leader (%s): %s", leader, trouble)

        assert self._endpoint is not None
        try:
            connections = await door.call(self._endpoint, lambda: leader, knock, note)
        except Refused as refusal:
            return on_refused(refusal)
        self._add(self._sending, leader.id, connections)
        self._owner.linked(leader.id)

    async def _connect(self, purpose: Purpose, node: str) -> Connections:
        """Raises TimeoutError. A refusal passes, since news of a member may come after its call."""
        assert self._endpoint is not None
        whom = partial(self.peers.get, node)
        async with asyncio.timeout(REACH_S):
            while True:
                with suppress(Refused):
                    return await door.call(self._endpoint, whom, Knock(purpose), lambda _: None)
                await asyncio.sleep(0.2)

    async def _dial(self, node: str) -> None:
        try:
            connections = await self._connect("steps", node)
        except TimeoutError:
            del self._dialled[node]
            return self._owner.unlinked(node, "cannot be reached")
        link = self._add(self._sending, node, connections)
        link.keep_windows_open()
        for parts in self._dialled.pop(node):
            link.send(parts)

    async def _open_link(
        self, purpose: Purpose, node: str, on_frame: OnFrame, on_lost: OnLost
    ) -> Link:
        return self._link(None, await self._connect(purpose, node), on_frame, on_lost)

    def _link(
        self, name: str | None, connections: Connections, on_frame: OnFrame, on_lost: OnLost
    ) -> Link:
        assert self._endpoint is not None
        return Link(self._endpoint, self._options, name, connections, on_frame, on_lost)

    def _let_in(self, caller: str, knock: Knock, connections: Connections) -> None:
        if self._closed:
            return
        if knock.purpose == "side":
            self.sides.serve(caller, partial(self._link, None, connections))
        elif knock.purpose == "steps":
            self._add(self._receiving, caller, connections)
        else:
            if caller in self._sending:
                self.drop(caller)
                self._owner.unlinked(caller, "has called again")
            self._lasting.add(caller)
            self._add(self._sending, caller, connections)
            self._owner.linked(caller)

    def _add(self, links: dict[str, Link], node: str, connections: Connections) -> Link:
        def on_frame(frame: memoryview) -> None:
            if links.get(node) is link and not self._closed:
                self._owner.take(node, frame)

        def on_lost(reason: str) -> None:
            if links.get(node) is link and not self._closed:
                del links[node]
                if links is self._sending:
                    self._owner.unlinked(node, reason)

        if earlier := links.get(node):
            self._spawn(earlier.close(0))
        name = f"with {self._owner.name_of(node)}" if links is self._sending else None
        link = links[node] = self._link(name, connections, on_frame, on_lost)
        return link

    def _spawn(self, job: Coroutine[Any, Any, Any]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)

    async def _hang_up(self) -> None:
        if self._door:
            self._door.close()
        links = [*self._sending.values(), *self._receiving.values()]
        await asyncio.gather(self.sides.close(), *(link.close(_CLOSE_S) for link in links))
        self._door, self._sending, self._receiving = None, {}, {}
