"""Who a stage is and where it listens, and the ways in which people write that down."""

from typing import Annotated

import iroh
import msgspec

from p2p.link.options import MAX_ADDRESSES, LinkError, LinkOptions, is_address

QUOTES = "\"'`\u2018\u2019\u201c\u201d"

Address = Annotated[str, msgspec.Meta(max_length=300)]


class Peer(msgspec.Struct, frozen=True):
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_ADDRESSES)] = ()
    relay: Address | None = None

    @classmethod
    def from_iroh(cls, addr: iroh.EndpointAddr) -> "Peer":
        addresses = tuple(addr.direct_addresses()[:MAX_ADDRESSES])
        return cls(addr.id().to_bytes().hex(), addresses, addr.relay_url())

    def to_iroh(self) -> iroh.EndpointAddr:
        key = iroh.EndpointId.from_bytes(bytes.fromhex(self.id))
        return iroh.EndpointAddr(key, self.relay, list(self.addresses))

    @property
    def ticket(self) -> str:
        return str(iroh.EndpointTicket.from_addr(self.to_iroh()))

    def merged(self, other: "Peer") -> "Peer":
        """The same stage, with the addresses of both descriptions."""
        addresses = tuple(dict.fromkeys(self.addresses + other.addresses))[:MAX_ADDRESSES]
        return Peer(self.id, addresses, self.relay or other.relay)

    def __str__(self) -> str:
        places = ", ".join(self.addresses[:3]) or self.relay
        return printable(f"{self.id[:10]} at {places}" if places else self.id[:10])


def printable(text: str) -> str:
    """Text from elsewhere, with nothing in it that a terminal would act on."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def given_peers(options: LinkOptions) -> dict[int, Peer]:
    """The stages that the user has named, by rank."""
    if options.roster:
        return {rank: Peer(each.id, each.addresses) for rank, each in enumerate(options.roster)}
    typed = (options.peers or "").strip()
    return parse_peers(typed, options) if typed else {}


def parse_peers(typed: str, options: LinkOptions) -> dict[int, Peer]:
    """Read IROH_PEER_ID: the next stage, or every stage in rank order."""
    # No form holds white space, so any is stray, such as the line break in a pasted ticket.
    words = [word.strip(QUOTES) for word in "".join(typed.split()).split(",")]
    peers = [_parse_peer(word) for word in words if word]
    if len(peers) == 1:
        given = {options.next_rank: peers[0]}
    elif len(peers) == options.world_size:
        given = dict(enumerate(peers))
    else:
        raise LinkError(
            f"IROH_PEER_ID lists {len(peers)} stages, but WORLD_SIZE is {options.world_size}. "
            "Give the next stage alone, or all stages in rank order."
        )
    if len({peer.id for peer in peers}) < len(peers):
        raise LinkError("IROH_PEER_ID lists one id twice. Each stage needs its own key.")
    if options.relay_mode == "off" and not given[options.next_rank].addresses:
        raise LinkError(
            f"IROH_PEER_ID has no address for rank {options.next_rank}, and with IROH_RELAY=off "
            "nothing can look one up. Give ID@HOST:PORT or that stage's ticket."
        )
    return given


def check_own_id(given: dict[int, Peer], own_id: str, rank: int) -> None:
    for listed_rank, peer in given.items():
        if peer.id == own_id and listed_rank != rank:
            raise LinkError(
                f"IROH_PEER_ID gives this stage's own id for rank {listed_rank}, but RANK is "
                f"{rank}. Give rank {listed_rank}'s id there, and each stage its own key or "
                "IROH_SEED."
            )
    if rank in given and given[rank].id != own_id:
        raise LinkError(
            f"IROH_PEER_ID lists {given[rank].id} as rank {rank}, but this stage's id is "
            f"{own_id}. Correct the list, or this stage's IROH_SEED or P2P_KEY_FILE."
        )


def _parse_peer(word: str) -> Peer:
    name, at, address = word.partition("@")
    try:
        if name.startswith("endpoint"):
            peer = Peer.from_iroh(iroh.EndpointTicket.from_string(name).endpoint_addr())
        else:
            peer = Peer(iroh.EndpointId.from_string(name.lower()).to_bytes().hex())
    except (iroh.IrohError, UnicodeError):
        raise LinkError(
            f"IROH_PEER_ID: {name[:80]!r} ({len(name)} characters) is not a stage's id or ticket. "
            "Give ID (64 hex digits), ID@HOST:PORT, or the whole ticket that the stage prints."
        ) from None
    if not at:
        return peer
    if not is_address(address):
        raise LinkError(
            f"IROH_PEER_ID: {address[:80]!r} is not HOST:PORT. Write node7:4000, 10.0.0.7:4000 "
            "or [fd00::7]:4000, with that stage's IROH_PORT."
        )
    return Peer(peer.id, (address,)).merged(peer)
