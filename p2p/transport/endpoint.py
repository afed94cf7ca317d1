"""This stage's iroh endpoint: binding it, and calling another stage from it."""

import asyncio
import errno
import gc
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

import iroh
import psutil

from p2p.transport import widening
from p2p.transport.bridge import Bridge
from p2p.transport.options import LinkError, LinkOptions, is_address, is_numeric
from p2p.transport.peers import Peer
from p2p.transport.route import Route

log = logging.getLogger(__name__)

ATTEMPT_S = 15
RELAY_WAIT_S = 5
CLOSE_S = 1
PORT_WAIT_S = 5  # an endpoint that has just closed keeps its port for up to 3 s
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "[::1]"}


class Endpoint:
    """Each stage may know the user's relay by another URL, and calls every stage through its own.

    A relay answers on the connection that a packet came by, so the URLs need not agree.
    """

    def __init__(
        self, inner: iroh.Endpoint, options: LinkOptions, route: Route | None, bridge: Bridge | None
    ) -> None:
        self.inner, self.widening = inner, widening.Widening()
        self._relay_mode = options.relay_mode
        self._alpn = _alpn(options)
        self._route, self._bridge = route, bridge

    @classmethod
    async def bind(cls, options: LinkOptions, secret: bytes) -> "Endpoint":
        route = Route.of(options)
        builder = iroh.EndpointBuilder()
        with ExitStack() as undo:
            bridge = (
                undo.enter_context(closing(Bridge(route))) if route and not route.is_plain else None
            )
            try:
                if options.relay_mode == "default":
                    builder.apply_n0()
                else:
                    builder.apply_minimal()
                    builder.relay_mode(_own_relay(route, bridge))
                builder.secret_key(secret)
                builder.alpns([_alpn(options), widening.ALPN])
                if options.port or options.interface:
                    for address in await _bind_addresses(options.port, _hosts(options.interface)):
                        builder.bind_addr(address)
                inner = await builder.bind()
            except iroh.IrohError as error:
                raise LinkError(
                    f"cannot open an iroh endpoint: {error.message()}. "
                    "Check IROH_PORT and IROH_RELAY."
                ) from None
            undo.pop_all()
        return cls(inner, options, route, bridge)

    async def close(self) -> None:
        """Hang up on everyone, waiting CLOSE_S at most."""
        try:
            await _close(self.inner)
        finally:
            if self._bridge:
                self._bridge.close()

    async def accept(self, incoming: iroh.Incoming) -> iroh.Connection | None:
        """None if the call was for a link that is up already."""
        connection = await (await incoming.accept()).connect()
        if connection.alpn() != widening.ALPN:
            return connection
        await self.widening.answer(connection)
        return None

    def describe(self) -> Peer:
        """This stage as others can reach it now. Addresses come and go."""
        return self._in_public(Peer.from_iroh(self.inner.addr()))

    async def reach_relay(self) -> bool:
        """Wait a little for the relay, so that a ticket names it. False if it does not answer."""
        if self._relay_mode == "off":
            return True
        with suppress(TimeoutError):
            await asyncio.wait_for(self.inner.online(), RELAY_WAIT_S)
            return True
        return False

    async def resolve(self, peer: Peer) -> Peer:
        """The peer as iroh takes it: numeric addresses, and a relay only if we may use one."""
        addresses = []
        for address in peer.addresses:
            addresses += [address] if is_numeric(address) else await _look_up(address)
        if self._relay_mode == "off":
            return Peer(peer.id, tuple(addresses))
        if self._relay_mode == "default":
            return Peer(peer.id, tuple(addresses), peer.relay)
        own_relay = self._bridge.url if self._bridge else self._relay_mode
        return Peer(peer.id, tuple(addresses), own_relay)

    async def advertise(self, address: str | None) -> None:
        """Offer an address that leads here from outside, such as a router's forwarded port.

        A link that began on the relay tries only the addresses that its two ends offer.
        """
        if address and is_address(address) and self._relay_mode != "off":
            with suppress(LinkError, iroh.IrohError):
                for each in [address] if is_numeric(address) else await _look_up(address):
                    await self.inner.add_external_addr(each)

    def _in_public(self, peer: Peer) -> Peer:
        """The bridge's URL means nothing on another host."""
        if self._route and peer.relay:
            return Peer(peer.id, peer.addresses, self._route.public_url)
        return peer

    async def dial(
        self, whom: Callable[[], Peer | None], on_trouble: Callable[[str], None]
    ) -> tuple[iroh.Connection, Peer]:
        """Call whoever `whom` names at the time, until one answers.

        Attempts overlap. A slow path needs a long attempt, but QUIC backs off within one, and
        would notice late that the stage has started.
        """
        loop = asyncio.get_running_loop()
        attempts: set[asyncio.Task[tuple[iroh.Connection, Peer] | None]] = set()
        started = due = loop.time()
        called = None
        try:
            while True:
                peer = whom()
                if peer and (peer != called or loop.time() >= due):
                    attempts.add(asyncio.create_task(self._attempt(peer, on_trouble)))
                    called = peer
                    due = loop.time() + (1 if loop.time() - started < 60 else 2.5)
                if not attempts:
                    await asyncio.sleep(0.1)
                    continue
                ended, attempts = await asyncio.wait(
                    attempts, timeout=0.1, return_when=asyncio.FIRST_COMPLETED
                )
                for attempt in ended:
                    if answered := attempt.result():
                        return answered
        finally:
            for attempt in attempts:
                attempt.cancel()

    async def _attempt(
        self, peer: Peer, on_trouble: Callable[[str], None]
    ) -> tuple[iroh.Connection, Peer] | None:
        try:
            async with asyncio.timeout(ATTEMPT_S):
                peer = await self.resolve(peer)
                return await self.inner.connect(peer.to_iroh(), self._alpn), self._in_public(peer)
        except TimeoutError:
            on_trouble("no answer")
        except LinkError as error:
            on_trouble(str(error))
        except iroh.IrohError as error:
            log.debug("calling %s failed: %s", self._in_public(peer), error.message())
            unknown = "No addressing information" in error.message()
            on_trouble("discovery has not found this id" if unknown else "it did not take the call")
        return None


async def is_gone(
    peer: iroh.EndpointId, relay: str, options: LinkOptions, timeout_s: float
) -> bool:
    """Whether the relay takes a call for the peer, and the peer does not.

    The call is from an endpoint of its own, since a stage's sends all that it has for a peer down
    the path that it has chosen. A relay that admits only listed ids leaves the question open.
    """
    builder = iroh.EndpointBuilder()
    builder.apply_minimal()
    builder.relay_mode(_relay_by_tcp(relay))
    with suppress(iroh.IrohError, LinkError):
        for address in _probe_port(0, _LOOPBACK):
            builder.bind_addr(address)
        caller = await builder.bind()
        try:
            await caller.online()
            call = caller.connect(iroh.EndpointAddr(peer, relay, []), _alpn(options))
            await asyncio.wait_for(call, timeout_s)
        except TimeoutError:
            return True
        finally:
            await _close(caller)
    return False


async def _close(endpoint: iroh.Endpoint) -> None:
    with suppress(TimeoutError, iroh.IrohError):
        await asyncio.wait_for(endpoint.close(), CLOSE_S)


def _alpn(options: LinkOptions) -> bytes:
    # The version is in the greeting instead, so that two versions can tell each other theirs.
    return f"p2p-vllm/{options.purpose}".encode()


def _own_relay(route: Route | None, bridge: Bridge | None) -> iroh.RelayMode:
    if route is None:
        return iroh.RelayMode.disabled()
    if bridge is None:
        return iroh.RelayMode.custom_from_urls([route.url])
    return _relay_by_tcp(bridge.url)


def _relay_by_tcp(url: str) -> iroh.RelayMode:
    """With no QUIC port, on which iroh would ask for its public address."""
    relays = iroh.RelayMap.empty()
    relays.insert(iroh.RelayConfig(url=url))
    return iroh.RelayMode.custom(relays)


def id_at(connection: iroh.Connection) -> str:
    """The other end's id, which it has proven in the TLS handshake."""
    return connection.remote_id().to_bytes().hex()


async def _look_up(address: str) -> list[str]:
    host, _, port = address.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        raise LinkError(f"the host name {host!r} does not resolve") from None
    ips = dict.fromkeys(str(place[0]) for *_, place in found)
    return [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ips]


def _hosts(interface: str | None) -> dict[socket.AddressFamily, str]:
    """Where to listen. A family that is left out would listen everywhere."""
    if interface is None:
        return {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "[::]"}
    usable = {
        name: {
            each.family: each.address if each.family == socket.AF_INET else f"[{each.address}]"
            for each in reversed(addresses)
            if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address
        }
        for name, addresses in psutil.net_if_addrs().items()
    }
    if not usable.get(interface):
        names = ", ".join(name for name, hosts in usable.items() if hosts)
        raise LinkError(
            f"P2P_INTERFACE is {interface!r}, but this host has addresses only on {names}."
        )
    return _LOOPBACK | usable[interface]


async def _bind_addresses(port: int, hosts: dict[socket.AddressFamily, str]) -> list[str]:
    for attempt in range(int(PORT_WAIT_S * 10)):
        with suppress(LinkError):
            return _probe_port(port, hosts)
        if attempt == 0:
            gc.collect()  # cancelled tasks of an earlier endpoint in this process may still hold it
        await asyncio.sleep(0.1)
    return _probe_port(port, hosts)


def _probe_port(port: int, hosts: dict[socket.AddressFamily, str]) -> list[str]:
    """Try the port first: iroh does not say why a bind failed, and a host may lack IPv6."""
    addresses = []
    for family, host in hosts.items():
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind((host.strip("[]"), port))
            addresses.append(f"{host}:{port}")
        except OSError as error:
            if family == socket.AF_INET or error.errno == errno.EADDRINUSE:
                raise LinkError(
                    f"cannot use UDP port {port}: {error.strerror}. Give each stage on this host "
                    "its own IROH_PORT, or unset it to take any free port."
                ) from None
    return addresses
