"""Members behind routers: nftables NATs on the hosts of an emulated network."""

import subprocess
from contextlib import contextmanager

import pytest

from p2p.cli.bench.network import Network
from tests.support.pools import PROMPTS, TOKENS, room
from tests.support.relay import running_relay
from tests.support.serving import eventually

pytestmark = pytest.mark.system

RULES = """table ip home {
    chain in { type filter hook input priority 0; iifname wan ct state new drop; }
    chain forwarded { type nat hook prerouting priority -100; %s }
    chain out { type nat hook postrouting priority 100; oifname wan masquerade %s; }
}"""


@contextmanager
def home(network, host, changes_ports=False, forwarded=None):
    """Yields the prefix that runs a command behind this host."""
    router = network.prefix(host)
    wait = [*router, "unshare", "--net", "sh", "-c", "echo; read _"]
    with subprocess.Popen(wait, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        inside, lan = (
            [*router[:-1], "--", "nsenter", f"--net=/proc/{holder.pid}/ns/net"],
            f"192.168.{host}",
        )
        forward = f"iifname wan udp dport {forwarded} dnat to {lan}.2;" if forwarded else ""
        for prefix, script in (
            (router, f"ip link add lan type veth peer eth0 netns {holder.pid}"),
            (router, f"ip addr add {lan}.1/24 dev lan; ip link set lan up"),
            (router, "echo 1 > /proc/sys/net/ipv4/ip_forward"),
            (
                router,
                f"nft '{RULES % (forward, 'fully-random' * changes_ports)}'".replace(
                    "\n", " ;"
                ).replace("{ ;", "{"),
            ),
            (inside, f"ip addr add {lan}.2/24 dev eth0; ip link set eth0 up; ip link set lo up"),
            (inside, f"ip route add default via {lan}.1"),
        ):
            subprocess.run([*prefix, "sh", "-ec", script], check=True)
        yield inside


def test_homes_link_directly_where_their_routers_allow_and_say_so_where_not(pool, model, expected):
    network = pool.enter_context(Network(5, rtt_s=0.01))
    relay = pool.enter_context(running_relay(network.address(0), network.prefix(0)))
    files = pool.files([{"prompt": PROMPTS[0], "max_tokens": TOKENS, "temperature": 0}])
    env = {"IROH_RELAY": relay}
    leader = pool.lead(
        model("llama"), *files, command="generate", env=env, prefix=network.prefix(0)
    )
    ann, bob = (pool.enter_context(home(network, host)) for host in (1, 2))
    cat = pool.enter_context(home(network, 3, changes_ports=True))
    dan = pool.enter_context(home(network, 4, changes_ports=True, forwarded=4000))
    pool.join("ann", room(3), prefix=ann)
    pool.join("bob", 0, prefix=bob)
    pool.join("dan", 0, "--advertise", f"{network.address(4)}:4000", prefix=dan)
    eventually(lambda: pool.member("ann").get("paths") == {"bob": "direct", "dan": "direct"}, 90)

    last = pool.join("cat", room(3), prefix=cat)
    leader.succeeds()
    assert pool.results()[0]["token_ids"] == expected("llama")[PROMPTS[0]]
    logs = pool.members["ann"].succeeds().log + last.succeeds().log
    assert "link with cat: relayed" in logs or "link with ann: relayed" in logs
