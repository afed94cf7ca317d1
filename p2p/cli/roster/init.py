"""`p2p roster init`: a roster, and a key for each stage."""

import argparse
import shlex
from pathlib import Path

import msgspec

from p2p import files
from p2p.errors import P2PError
from p2p.transport.identity import new_key
from p2p.transport.options import MAX_WORLD_SIZE, Listed
from p2p.transport.roster_file import FILE_NAME, KEYS_FOLDER, VERSION, RosterFile, key_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stages", type=int, required=True, metavar="N", help="over all sites")
    add("--output", type=Path, default=Path("roster"), metavar="DIR", help="(default: roster)")
    add("--relay", default="default", help="default (n0's relays), off, or your relay's URL")
    add(
        "--address",
        metavar="RANK=HOST:PORT,...",
        action="append",
        default=[],
        help="where that stage may be, if it can be reached with no relay; may be repeated",
    )


def run(args: argparse.Namespace) -> None:
    if not 2 <= args.stages <= MAX_WORLD_SIZE:
        raise P2PError(f"--stages is {args.stages}. Give 2 to {MAX_WORLD_SIZE}.")
    addresses = _addresses(args.address, args.stages)
    folder = args.output.expanduser()
    path, keys = folder / FILE_NAME, folder / KEYS_FOLDER

    def roster(ids: list[str]) -> RosterFile:
        return RosterFile(VERSION, args.relay, tuple(map(Listed, ids, addresses)))

    if problem := roster([f"{rank:064x}" for rank in range(args.stages)]).problem():
        raise P2PError(f"{problem}.")
    try:
        if path.exists():
            raise P2PError(f"{path} exists, and sites may be using it. Give another --output.")
        ids = [new_key(key_path(keys, rank)) for rank in range(args.stages)]
    except OSError as error:
        raise P2PError(f"cannot write keys in {keys}: {error.strerror}.") from None
    files.replace(path, msgspec.json.format(msgspec.json.encode(roster(ids))) + b"\n")
    print(
        f"Wrote {path}, and {args.stages} keys in {keys}.\n"
        "Copy the roster to each site, with the keys of that site's stages alone. There, add\n"
        f"  --roster {shlex.quote(str(path))} --keys {shlex.quote(str(keys))} --first-rank RANK"
    )


def _addresses(given: list[str], stages: int) -> list[tuple[str, ...]]:
    addresses: list[tuple[str, ...]] = [()] * stages
    for text in given:
        rank, _, places = "".join(text.split()).partition("=")
        if not (rank.isdecimal() and len(rank) < 4 and int(rank) < stages and places):
            raise P2PError(
                f"--address is {text!r}. Give RANK=HOST:PORT, with a rank from 0 to {stages - 1}."
            )
        addresses[int(rank)] += tuple(filter(None, places.split(",")))
    return addresses
