"""The way to the user's relay: through a proxy, a forwarded port or TLS with a private CA.

iroh's bindings have none of these. Only the standard library is imported, since the bridge's
process starts from here.
"""

import asyncio
import base64
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore

from p2p.transport.options import LinkError, LinkOptions

CONNECT_S = 10
END_OF_HEAD = b"\r\n\r\n"
_PORTS = {"http": 80, "https": 443}
_PLACE = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\d{1,5}))?")
_LOOPBACK = re.compile(r"localhost\.?|127(\.\d+){3}|::1")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Place:
    host: str
    port: int
    tls: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Route:
    url: str = field(repr=False)
    address: str | None = None  # where to connect, instead of the URL's host and port
    ca_file: str | None = None
    proxy: str | None = field(default=None, repr=False)  # its URL may hold a password
    proxy_variable: str = "P2P_RELAY_PROXY"

    @classmethod
    def of(cls, options: LinkOptions) -> "Route | None":
        """The checked route to the user's own relay, if there is one."""
        if options.relay_mode == "off":
            return None
        typed = (options.relay_proxy or "").strip()
        proxy = None if typed.lower() in ("", "off") else typed
        if options.relay_mode == "default":
            if proxy or options.relay_ca or options.relay_address:
                raise LinkError(
                    "P2P_RELAY_PROXY, P2P_RELAY_CA and P2P_RELAY_ADDRESS describe the way to one "
                    "relay, but IROH_RELAY names none. Set it to the relay's URL on every stage."
                )
            return None
        ca_file = str(Path(options.relay_ca).expanduser()) if options.relay_ca else None
        route = cls(options.relay_mode, options.relay_address, ca_file, proxy)
        if not typed and (found := _usual_proxy(route._target)):
            route = cls(route.url, route.address, ca_file, *found)
        route._check()
        return route

    @property
    def is_plain(self) -> bool:
        """Whether iroh can take it alone."""
        return not (self.proxy or self.address or self.ca_file)

    @property
    def host_header(self) -> str:
        relay = self._relay
        return str(relay).removesuffix(":443" if relay.tls else ":80")

    @property
    def public_url(self) -> str:
        """Without a query, which may hold the relay's access token."""
        return f"{'https' if self._relay.tls else 'http'}://{self.host_header}"

    def __str__(self) -> str:
        at = f" at {self._target}" if self.address else ""
        through = f" through the proxy {self._proxy[0]}" if self.proxy else ""
        return f"{self.public_url}{at}{through}"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Streams]:
        """A stream to the relay's HTTP server, or a LinkError that names the step that failed."""
        proxy, credentials = self._proxy if self.proxy else (None, "")
        if proxy:
            first, whom, fix = proxy, "the proxy", f"Check {self.proxy_variable}."
        elif self.address:
            first, whom = self._target, "the relay's forwarded port"
            fix = "Start whatever forwards it, or check P2P_RELAY_ADDRESS."
        else:
            first, whom = self._target, "the relay"
            fix = (
                "Check IROH_RELAY, and that the relay runs. If this network has no way out, "
                "set P2P_RELAY_PROXY or forward a port."
            )
        async with _step(f"{whom} {first}", fix):
            reader, writer = await asyncio.open_connection(first.host, first.port)
        try:
            if proxy:
                async with _step(f"the proxy {proxy}", fix):
                    if proxy.tls:
                        await self._secure(writer, proxy, "the proxy")
                    await self._tunnel((reader, writer), proxy, credentials)
            if self._relay.tls:
                async with _step(f"the relay {self}", "Check IROH_RELAY's scheme and port."):
                    await self._secure(writer, self._relay, "the relay")
            yield reader, writer
        finally:
            writer.close()

    async def probe(self) -> None:
        """Ask what iroh asks before it settles on a relay."""
        fix = "Check IROH_RELAY's scheme and port, and that a relay runs there."
        async with self.connect() as streams, _step(f"the relay {self}", fix):
            status = await _ask(streams, "GET /ping", self.host_header, "Connection: close")
        if status != 200:
            raise LinkError(f"{self} is no iroh relay: /ping gives HTTP {status}. {fix}")

    @property
    def _relay(self) -> Place:
        url = urlsplit(self.url)
        try:
            host = (url.hostname or "").encode("idna").decode()
        except UnicodeError:
            raise LinkError(f"IROH_RELAY: {url.hostname!r} is not a host name.") from None
        return Place(host, url.port or _PORTS[url.scheme], url.scheme == "https")

    @property
    def _target(self) -> Place:
        if not self.address:
            return self._relay
        if place := _place(self.address.strip(), 0, self._relay.tls):
            return place
        raise LinkError(
            f"P2P_RELAY_ADDRESS is {self.address[:80]!r}. Give HOST:PORT, such as 127.0.0.1:8443."
        )

    @property
    def _proxy(self) -> tuple[Place, str]:
        """Where it is, and its USER:PASSWORD. People leave / and # in passwords unescaped."""
        scheme, rest = "http", (self.proxy or "").strip()
        if named := re.match(r"(\w+)://", rest):
            scheme, rest = named[1].lower(), rest[named.end() :]
        credentials, _, where = rest.rpartition("@")
        if scheme in _PORTS and (
            place := _place(where.rstrip("/"), _PORTS[scheme], scheme == "https")
        ):
            return place, credentials
        raise LinkError(
            f"{self.proxy_variable} is not an HTTP proxy's URL. Give "
            "http://[USER:PASSWORD@]HOST:PORT or https://..., or set P2P_RELAY_PROXY=off. "
            "SOCKS is not supported: forward a port instead (P2P_RELAY_ADDRESS)."
        )

    def _check(self) -> None:
        str(self), self._target
        if self.ca_file:
            self._trust()

    def _trust(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.ca_file:
            try:
                context.load_verify_locations(self.ca_file)
            except OSError as error:
                why = "no PEM certificate in it" if isinstance(error, ssl.SSLError) else None
                raise LinkError(
                    f"cannot use P2P_RELAY_CA={self.ca_file}: {why or error.strerror}. Give the "
                    "CA's certificate in PEM (openssl x509 -inform der converts one)."
                ) from None
        return context

    async def _secure(self, writer: asyncio.StreamWriter, place: Place, whom: str) -> None:
        try:
            await writer.start_tls(self._trust(), server_hostname=place.host.rstrip("."))
        except ssl.SSLCertVerificationError as error:
            fix = "Set P2P_RELAY_CA to the PEM certificate of the CA that signed it."
            if "mismatch" in error.verify_message:
                fix = "Put a name from the certificate in its URL."
                if whom == "the relay":
                    fix += " If that name does not lead there, also set P2P_RELAY_ADDRESS."
            elif "expired" in error.verify_message or "not yet" in error.verify_message:
                fix = "Renew it, or correct this machine's clock."
            raise LinkError(
                f"the certificate of {whom} {place} is not trusted "
                f"({error.verify_message.rstrip('.')}). {fix}"
            ) from None

    async def _tunnel(self, streams: Streams, proxy: Place, credentials: str) -> None:
        login = base64.b64encode(unquote_to_bytes(os.fsencode(credentials))).decode()
        headers = [f"Proxy-Authorization: Basic {login}"] if credentials else []
        status = await _ask(streams, f"CONNECT {self._target}", str(self._target), *headers)
        if status == 407:
            raise LinkError(
                f"the proxy {proxy} {'refuses the' if credentials else 'wants a'} user name and "
                f"password. Set {self.proxy_variable} to http://USER:PASSWORD@HOST:PORT. "
                "Only Basic authentication is supported."
            )
        if not 200 <= status < 300:
            fix = (
                "Check IROH_RELAY, and that the relay runs."
                if status >= 500
                else "Many proxies allow port 443 alone: run the relay there, or have it allowed."
            )
            raise LinkError(
                f"the proxy {proxy} does not connect to {self._target} (HTTP {status}). {fix} "
                "If the relay needs no proxy, set P2P_RELAY_PROXY=off."
            )


def _usual_proxy(target: Place) -> tuple[str, str] | None:
    """The proxy that curl would take, and its variable."""
    proxies = getproxies_environment()
    if _LOOPBACK.fullmatch(target.host) or proxy_bypass_environment(str(target), proxies):
        return None
    for scheme in ("https" if target.tls else "http", "all"):
        if scheme in proxies:
            name = f"{scheme}_proxy"
            return proxies[scheme], name if name in os.environ else name.upper()
    return None


def _place(text: str, usual_port: int, tls: bool) -> Place | None:
    match = _PLACE.fullmatch(text)
    if match and text.isascii() and 0 < (port := int(match[3] or usual_port)) < 2**16:
        return Place(match[1] or match[2], port, tls)
    return None


async def _ask(streams: Streams, request: str, host: str, *headers: str) -> int:
    """The status alone. The rest of an answer could quote the request, password and all."""
    reader, writer = streams
    lines = [f"{request} HTTP/1.1", f"Host: {host}", *headers]
    writer.write("\r\n".join(lines).encode() + END_OF_HEAD)
    if status := re.match(rb"HTTP/1\.[01] (\d{3})", await reader.readuntil(END_OF_HEAD)):
        return int(status[1])
    raise EOFError


@asynccontextmanager
async def _step(whom: str, fix: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(CONNECT_S):
            yield
    except (OSError, EOFError, asyncio.LimitOverrunError) as error:
        raise LinkError(f"cannot reach {whom}: {_cause(error)}. {fix}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {CONNECT_S} s"
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, OSError):
        return os.strerror(error.errno).lower() if error.errno else "the connection failed"
    return "it gave no HTTP answer"
