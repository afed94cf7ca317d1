"""How a stage finds the others. Plain values, so that settings can be checked without iroh."""

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from p2p.errors import P2PError

MAX_WORLD_SIZE = 256
# iroh keeps 10 MB in flight on a connection at most, and a lost packet slows only its own.
RING_CONNECTIONS = 4
MAX_ADDRESSES = 32
QUOTES = "\"'`\u2018\u2019\u201c\u201d"  # round what people paste
_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+(%\d+)?\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?):(\d{1,5})")


class LinkError(P2PError):
    """The stages cannot meet."""


class Listed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A stage on a roster. It may be at any of its addresses."""

    id: str
    addresses: tuple[str, ...] = ()

    @property
    def port(self) -> int:
        return int(self.addresses[0].rpartition(":")[2]) if self.addresses else 0


@dataclass(frozen=True)
class LinkOptions:
    rank: int
    world_size: int
    peers: str | None = None  # IROH_PEER_ID, as typed
    seed: int | None = None  # IROH_SEED
    key_file: Path | None = None  # P2P_KEY_FILE
    port: int = 0  # IROH_PORT
    relay: str | None = None  # IROH_RELAY
    relay_proxy: str | None = field(default=None, repr=False)  # P2P_RELAY_PROXY: a secret
    relay_ca: Path | None = None  # P2P_RELAY_CA
    relay_address: str | None = None  # P2P_RELAY_ADDRESS
    rendezvous: Path | None = None  # P2P_RENDEZVOUS
    roster: tuple[Listed, ...] = ()  # P2P_ROSTER, in rank order
    interface: str | None = None  # P2P_INTERFACE
    join_timeout_s: float = 7200
    silence_timeout_s: float = 10
    healthy_silence_s: float | None = None  # the same, on a link that has never gone quiet
    rejoin_timeout_s: float = 0  # 0 ends the run when a stage is lost
    purpose: str = "link"  # stages with different purposes never connect

    def __post_init__(self) -> None:
        if not 1 <= self.world_size <= MAX_WORLD_SIZE:
            raise LinkError(f"WORLD_SIZE is {self.world_size}. Give 1 to {MAX_WORLD_SIZE}.")
        if not 0 <= self.rank < self.world_size:
            raise LinkError(
                f"RANK is {self.rank}, but WORLD_SIZE={self.world_size} has ranks "
                f"0 to {self.world_size - 1}."
            )
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise LinkError(f"IROH_SEED is {self.seed}. Give a number from 0 to 2^64 - 1.")
        if not 0 <= self.port < 2**16:
            raise LinkError(f"IROH_PORT is {self.port}. Give 1 to 65535, or 0 for any free port.")
        if self.relay_mode not in ("default", "off") and not is_relay_url(self.relay_mode):
            raise LinkError(
                f"IROH_RELAY is {self.relay!r}. Give `default`, `off`, or your relay's URL, "
                "such as https://relay.example.org."
            )
        if self.peers and self.rendezvous:
            raise LinkError("IROH_PEER_ID and P2P_RENDEZVOUS are both set. Unset one of them.")
        if not (self.join_timeout_s > 0 and self.silence_timeout_s > 0):
            raise LinkError("the join timeout and the silence timeout must be above 0 seconds.")

    @property
    def relay_mode(self) -> str:
        """`default`, `off` or a URL."""
        typed = (self.relay or "").strip()
        if not typed:
            return "off" if self.rendezvous else "default"
        return typed.lower() if typed.isalpha() else typed

    @property
    def trusts_folder(self) -> bool:
        """Whether the rendezvous folder says who the stages are, and not only where."""
        return self.rendezvous is not None and not self.roster

    @property
    def listed_by(self) -> str:
        """What names the other stages, so that a message blames only what the user gave."""
        if self.roster:
            return "the roster"
        if self.rendezvous:
            return "P2P_RENDEZVOUS"
        return "IROH_PEER_ID" if self.peers else "the pasted ticket"

    @property
    def next_rank(self) -> int:
        return (self.rank + 1) % self.world_size

    @property
    def linked_ranks(self) -> set[int]:
        """Rank 0 links to every stage, and every stage to its neighbours on the ring."""
        neighbours = {0, self.next_rank, (self.rank - 1) % self.world_size}
        return (set(range(self.world_size)) if self.rank == 0 else neighbours) - {self.rank}

    def connections_to(self, rank: int) -> int:
        """Activations go between neighbours. Any other link carries only a few calls."""
        neighbours = (rank - self.rank) % self.world_size in (1, self.world_size - 1)
        return RING_CONNECTIONS if neighbours else 1

    @property
    def dialled_ranks(self) -> set[int]:
        """The links that this end opens. Ring links go the way that addresses were given."""
        last = self.world_size - 1
        if self.rank == 0:
            return {rank for rank in self.linked_ranks if rank == 1 or rank != last}
        return {self.next_rank} if last > 1 else set()


def is_numeric(address: str) -> bool:
    try:
        ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
    except ValueError:
        return False
    return True


def is_address(text: str) -> bool:
    """HOST:PORT."""
    match = _HOST_AND_PORT.fullmatch(text)
    looks_numeric = text.startswith("[") or re.fullmatch(r"[\d.:]+", text)
    return bool(match and 0 < int(match[4]) < 2**16 and (is_numeric(text) or not looks_numeric))


def is_relay_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
