"""Keeps web pages of other sites away from a port.

A page can send a request to any address, and says where it is from in `Origin`. It can also point
its own name at that address (DNS rebinding), and then only `Host` gives it away.
"""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Protocol
from urllib.parse import urlsplit

ANY = "*"
# Nobody outside the local network can own such a name, nor one without a dot.
_PRIVATE_DOMAINS = (".local", ".internal", ".home.arpa")
_SHOWN = 100


class Headers(Protocol):
    def get(self, name: str, /) -> str | None: ...


class Origins:
    def __init__(self, host: str = "127.0.0.1", allowed: Sequence[str] = ()) -> None:
        """`host` is where the port listens, as the user wrote it."""
        self.allowed = tuple(allowed)
        self._names = {"localhost", host.lower(), *map(_name_in, allowed)} - {""}
        self._is_loopback = host == "localhost"
        with suppress(ValueError):
            self._is_loopback = ipaddress.ip_address(host).is_loopback

    def objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host") or "", headers.get("origin")
        if ANY in self.allowed:
            return None
        if host and not self._is_own(_name_in(f"//{host}")):
            return (
                f"this server is not known as {host[:_SHOWN]!a}. Use its address, or start it "
                "with that name's URL in --allowed-origins."
            )
        if origin is None or origin in self.allowed:
            return None
        # A proxy may have rewritten Host, but no page can set Sec-Fetch-Site.
        if origin.partition("://")[2] == host or headers.get("sec-fetch-site") == "same-origin":
            return None
        return f"pages of {origin[:_SHOWN]!a} may not call this server. See --allowed-origins."

    def cors(self, headers: Headers) -> dict[str, str]:
        """What lets a page of an allowed origin send its request and read the answer."""
        origin = headers.get("origin") or ""
        if not (origin and {ANY, origin} & {*self.allowed}):
            return {}
        granted = {
            "Access-Control-Allow-Origin": ANY if ANY in self.allowed else origin,
            "Access-Control-Expose-Headers": "Retry-After, X-Replica",
            "Vary": "Origin",
        }
        asked = headers.get("access-control-request-headers")
        if asked and asked.isascii() and asked.isprintable():
            granted["Access-Control-Allow-Headers"] = asked
        return granted

    def _is_own(self, name: str) -> bool:
        if name in self._names or name.endswith(".localhost"):
            return True
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        is_private = name.endswith(_PRIVATE_DOMAINS) or (bool(name) and "." not in name)
        return (is_private and not self._is_loopback) or name in _machine_names()


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""


@cache
def _machine_names() -> set[str]:
    name = socket.gethostname()
    names = {name, name.partition(".")[0], os.environ.get("SLURMD_NODENAME") or name}
    with suppress(OSError, UnicodeError):
        full, aliases, _ = socket.gethostbyname_ex(name)
        names |= {full, *aliases, socket.getfqdn()}
    return {each.lower() for each in names}
