"""The file that names every stage of a pipeline that spans sites. It holds no secret."""

import re
from pathlib import Path

import msgspec

from p2p.configs.files import read_config
from p2p.transport.options import (
    MAX_ADDRESSES,
    MAX_WORLD_SIZE,
    LinkError,
    Listed,
    is_address,
    is_relay_url,
)

VERSION = 1
FILE_NAME = "roster.json"
KEYS_FOLDER = "keys"


class RosterFile(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    relay: str  # as IROH_RELAY
    stages: tuple[Listed, ...]

    def problem(self) -> str | None:
        if self.relay not in ("default", "off") and not is_relay_url(self.relay):
            return f"the relay is {self.relay!r}. Give default, off, or your relay's URL"
        if not 2 <= len(self.stages) <= MAX_WORLD_SIZE:
            return f"a roster has 2 to {MAX_WORLD_SIZE} stages, not {len(self.stages)}"
        if len({stage.id for stage in self.stages}) < len(self.stages):
            return "two stages have one id"
        for rank, stage in enumerate(self.stages):
            if not re.fullmatch(r"[0-9a-f]{64}", stage.id):
                return f"the id of rank {rank} is not 64 hex digits"
            if len(stage.addresses) > MAX_ADDRESSES:
                return f"rank {rank} has more than {MAX_ADDRESSES} addresses"
            for address in stage.addresses:
                if not is_address(address):
                    return f"{address[:80]!r}, for rank {rank}, is not HOST:PORT"
        if self.relay == "off" and not any(stage.addresses for stage in self.stages):
            return "with no relay, the sites need addresses to find each other. Add --address"
        return None


def key_path(folder: Path, rank: int) -> Path:
    return folder / f"stage-{rank}.key"


def read_roster(path: Path) -> RosterFile:
    content = read_config(str(path))
    if content.get("version") != VERSION:
        raise LinkError(f"{path} is not a roster of version {VERSION}. See `p2p roster init`.")
    try:
        roster = msgspec.convert(content, RosterFile)
    except msgspec.ValidationError as error:
        raise LinkError(f"{path} is not a roster: {error}.") from None
    if problem := roster.problem():
        raise LinkError(f"{path}: {problem}.")
    return roster
