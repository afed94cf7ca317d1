"""What can be told of the network from this host alone."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.request import getproxies

from p2p.cli.doctor.findings import Finding, failed, ok, warning
from p2p.shards.files import MIB, size_text
from p2p.transport.options import LinkOptions
from p2p.transport.presence import reached_relay
from p2p.transport.route import Route

SYSCTL = Path("/proc/sys/net/core")
_BUFFER_BYTES = 4 * MIB


def check_port(options: LinkOptions) -> Iterator[Finding]:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind(("", options.port))
        except OSError as error:
            fix = "End the stage that uses it, or choose another IROH_PORT."
            yield failed("port", f"cannot use UDP port {options.port}: {error.strerror}", fix)


def check_relay(options: LinkOptions) -> Iterator[Finding]:
    if options.relay_mode == "off":
        yield ok("relay", "off: stages need direct UDP to each other")
        return
    if route := Route.of(options):
        asyncio.run(route.probe())
    if reached := reached_relay(options):
        yield ok("relay", f"connected to {route or reached}")
    elif route is None:
        way = (
            "iroh does not use your HTTP proxy for them, but does for one relay named in IROH_RELAY"
            if "https" in getproxies()
            else "Name a relay that this host can reach in IROH_RELAY"
        )
        yield warning(
            "relay",
            "n0's relays do not answer, so a bare id cannot be found",
            f"{way}. Or set IROH_RELAY=off and give ID@HOST:PORT. See docs/network.md.",
        )
    else:
        fix = "Check that the relay admits this id, and that what is in front passes WebSockets."
        if route.is_plain and route.public_url.startswith("https"):
            fix += " iroh ignores this machine's CAs: name a private one in P2P_RELAY_CA."
        yield failed("relay", f"{route} answers HTTP, but iroh cannot use it", fix)


def check_buffers() -> Iterator[Finding]:
    with suppress(OSError, ValueError):
        least = min(int((SYSCTL / name).read_text()) for name in ("rmem_max", "wmem_max"))
        if least < _BUFFER_BYTES:
            yield warning(
                "buffers",
                f"Linux caps UDP buffers at {size_text(least)}, which can slow a fast link",
                f"sysctl -w net.core.rmem_max={_BUFFER_BYTES} net.core.wmem_max={_BUFFER_BYTES}",
            )
