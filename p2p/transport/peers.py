"""Who a stage is and where it listens, and the ways in which people write that down."""

from typing import Annotated

import iroh
import msgspec

from p2p.transport.options import MAX_ADDRESSES, QUOTES, LinkError, LinkOptions, is_address

Id = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Address = Annotated[str, msgspec.Meta(max_length=300)]


class Peer(msgspec.Struct, frozen=True):
    id: Id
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
    try:
        return parse_peers(typed, options) if typed else {}
    except LinkError as error:
        raise LinkError(f"IROH_PEER_ID: {error}") from None


def parse_peers(typed: str, options: LinkOptions) -> dict[int, Peer]:
    """Read the next stage, or every stage in rank order, from a variable or the terminal."""
    # No form holds white space, so any is stray, such as the line break in a pasted ticket.
    words = [word.strip(QUOTES) for word in "".join(typed.split()).split(",")]
    peers = [_parse_peer(word) for word in words if word]
    if len(peers) == 1:
        given = {options.next_rank: peers[0]}
    elif len(peers) == options.world_size:
        given = dict(enumerate(peers))
    else:
        raise LinkError(
            f"that lists {len(peers)} stages, but WORLD_SIZE is {options.world_size}. "
            "Give the next stage alone, or all stages in rank order."
        )
    if len({peer.id for peer in peers}) < len(peers):
        raise LinkError("that lists one id twice. Each stage needs its own key.")
    if options.relay_mode == "off" and not given[options.next_rank].addresses:
        raise LinkError(
            f"that has no address for rank {options.next_rank}, and with IROH_RELAY=off "
            "nothing can look one up. Give ID@HOST:PORT or that stage's ticket."
        )
    return given


def check_own_id(given: dict[int, Peer], own_id: str, options: LinkOptions) -> None:
    rank = options.rank
    source = options.listed_by if options.peers else "that"
    for listed_rank, peer in given.items():
        if peer.id == own_id and listed_rank != rank:
            problem = (
                f"{source} gives this stage's own ticket or id for rank {listed_rank}, but this "
                f"is rank {rank}. Give the one that rank {listed_rank} prints."
            )
            if options.seed is not None or options.key_file:
                variable = "P2P_KEY_FILE" if options.seed is None else "IROH_SEED"
                problem += f" If it prints the same, give each stage its own {variable}."
            raise LinkError(problem)
    if rank in given and given[rank].id != own_id:
        raise LinkError(
            f"{source} lists {given[rank].id} as rank {rank}, but this stage's id is {own_id}. "
            f"Correct the list on every stage, or {bring_the_key(options)}."
        )


def bring_the_key(options: LinkOptions) -> str:
    """How a stage takes the place of one with another id."""
    if options.roster:
        return "give this stage the roster and key that the ring was started with"
    if options.seed is not None:
        return "give this stage the IROH_SEED of the one that it replaces"
    return (
        "copy the key file of the stage that this one replaces (by default in "
        "~/.local/state/p2p-vllm/keys on its host), and name the copy in P2P_KEY_FILE"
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
            f"{name[:80]!r} ({len(name)} characters) is not a stage's id or ticket. "
            "Give ID (64 hex digits), ID@HOST:PORT, or the whole ticket that the stage prints."
        ) from None
    if not at:
        return peer
    if not is_address(address):
        raise LinkError(
            f"{address[:80]!r} is not HOST:PORT. Write node7:4000, 10.0.0.7:4000 "
            "or [fd00::7]:4000, with that stage's IROH_PORT."
        )
    return Peer(peer.id, (address,)).merged(peer)
