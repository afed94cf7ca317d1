"""Two hosts that cannot send UDP, a gateway, and a relay whose certificate is from a private CA."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import trustme

from p2p.cli.bench.network import Network
from tests.support.gateways import LOGIN, RELAY_NAME, forwarded_port, running_proxy
from tests.support.relay import running_relay

OUTSIDE, GATEWAY = 2, 3


def make_certificate(folder, *names):
    """The files of a new CA, and of a server's key and certificate from it."""
    authority = trustme.CA()
    ca, server = folder / "ca.pem", folder / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(server)
    return ca, server


def block_udp(network, host):
    ip = shutil.which("ip") or "/usr/sbin/ip"
    rule = [ip, "rule", "add", "ipproto", "udp", "prohibit"]
    subprocess.run([*network.prefix(host), *rule], check=True)


@contextmanager
def closed_site(folder):
    """Host 0 reaches the relays only through the gateway. Host 1 reaches them by TCP."""
    with Network(hosts=4, rtt_s=0.004) as network, ExitStack() as stack:
        for host in (0, 1):
            block_udp(network, host)
        network.cut(0, OUTSIDE)
        ca, certificate = make_certificate(folder, RELAY_NAME)
        outside = network.address(OUTSIDE), network.prefix(OUTSIDE)
        gateway = network.address(GATEWAY), network.prefix(GATEWAY)
        plain = stack.enter_context(running_relay(*outside))
        secure = stack.enter_context(running_relay(*outside, certificate, RELAY_NAME))
        proxy = f"{gateway[0]}:{stack.enter_context(running_proxy(secure, *gateway))}"

        def forward(relay):
            """A port on host 0's loopback that leads to a relay by way of the gateway."""
            hop = stack.enter_context(forwarded_port(relay, *gateway))
            near = forwarded_port(f"{gateway[0]}:{hop}", prefix=network.prefix(0))
            return f"127.0.0.1:{stack.enter_context(near)}"

        yield SimpleNamespace(
            network=network,
            plain_url=plain,
            url=f"https://{RELAY_NAME}",
            address=secure.removeprefix("https://"),
            ca=ca,
            proxy=f"http://{quote(LOGIN, safe=':')}@{proxy}",
            forward=forward,
        )
