"""What two stages tell each other before there is a link, and when they disagree."""

import struct
from typing import Annotated, TypeVar

import iroh
import msgspec

from p2p.transport.options import MAX_WORLD_SIZE, LinkOptions
from p2p.transport.peers import Address, Id, Peer, bring_the_key, printable

VERSION = 5
MAX_GREETING_BYTES = 256 * 1024
MAX_FAULT_LETTERS = 1000
LENGTH = struct.Struct("<I")

T = TypeVar("T")
Number = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Basics(msgspec.Struct):
    """Every version of the protocol keeps these, so that any two can say how they differ."""

    version: Number
    rank: Number
    world_size: Number


class Greeting(Basics):
    """Both the question and the answer."""

    # The sender, then each stage after it on the ring, as far as they have answered.
    roster: Annotated[list[Peer], msgspec.Meta(max_length=MAX_WORLD_SIZE)] = []
    # Asks, or agrees, that this connection carries frames from here on.
    link: bool = False
    # Which of the link's connections it is. They are opened in order.
    number: Number = 0
    # With `link`: the address that the sender was given for the other end.
    known_at: Address | None = None
    # The sender's ring has closed without the caller.
    refused: bool = False
    # The id by which the sender knows the caller's rank, where that is not the caller's.
    expects: Id | None = None
    # The sender was on a ring that broke, so the ids that it knows are no mistake.
    again: bool = False
    # Why the sender is stopping.
    fault: Annotated[str, msgspec.Meta(max_length=MAX_FAULT_LETTERS)] | None = None


class BadGreeting(Exception):
    pass


async def write_greeting(stream: iroh.BiStream, message: msgspec.Struct) -> None:
    data = msgspec.json.encode(message)
    await stream.send().write_all(LENGTH.pack(len(data)) + data)


async def read_greeting(stream: iroh.BiStream) -> Greeting:
    return decode_greeting(await _read(stream))


def decode_greeting(data: bytes) -> Greeting:
    basics = _decode(data, Basics)
    if basics.version != VERSION:
        return Greeting(basics.version, basics.rank, basics.world_size)
    return _decode(data, Greeting)


async def read_message(stream: iroh.BiStream, kind: type[T]) -> T:
    return _decode(await _read(stream), kind)


async def _read(stream: iroh.BiStream) -> bytes:
    incoming = stream.recv()
    (size,) = LENGTH.unpack(await incoming.read_exact(LENGTH.size))
    if size > MAX_GREETING_BYTES:
        raise BadGreeting("its greeting is oversized")
    return await incoming.read_exact(size)


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadGreeting("its greeting is garbled") from error


def disagreement(ours: Basics, theirs: Greeting, expected_rank: int | None) -> str | None:
    """Why the two cannot be in one pipeline, in words that hold on every stage."""
    us, them = f"rank {ours.rank}", f"rank {theirs.rank}"
    if theirs.version != ours.version:
        return (
            f"link protocol version differs: {us} has {ours.version}, {them} has "
            f"{theirs.version}. Install the same p2p-vllm on every stage."
        )
    if theirs.fault:
        return printable(theirs.fault)
    if theirs.world_size != ours.world_size:
        return (
            f"WORLD_SIZE differs: {us} has {ours.world_size}, {them} has {theirs.world_size}. "
            "Give every stage the same."
        )
    if theirs.rank == ours.rank:
        needed = (
            "" if expected_rank in (None, ours.rank) else f", and one needs RANK={expected_rank}"
        )
        return (
            f"two stages have RANK={ours.rank}{needed}. Give each stage its own RANK, and each "
            "pipeline its own keys or rendezvous folder."
        )
    if expected_rank is not None and theirs.rank != expected_rank:
        return (
            f"RANK differs: {us} expects a stage to be rank {expected_rank}, but it has "
            f"RANK={theirs.rank}. Correct that RANK, or the ticket or id that {us} was given."
        )
    return None


def no_place(options: LinkOptions, refusal: Greeting, peer: Peer) -> str:
    return (
        f"the next stage ({peer}) is rank {refusal.rank} of {refusal.world_size} in a running "
        f"pipeline, which has no place for this rank {options.rank} of {options.world_size}. "
        f"Stop that pipeline, or check RANK, WORLD_SIZE and {options.listed_by}."
    )


def wrong_key(options: LinkOptions, answer: Greeting, own_id: str) -> str:
    return (
        f"rank {answer.rank} refuses this stage: it knows rank {options.rank} by the id "
        f"{answer.expects}, but this stage's id is {own_id}. Start the other stages again with "
        f"this id, or {bring_the_key(options)}."
    )
