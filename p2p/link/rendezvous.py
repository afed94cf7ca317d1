"""A folder that all stages see, with one record for each rank.

A record is only a lead: it counts once its stage answers. So a record of an earlier run does no
harm, and nothing depends on a clock.
"""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from p2p.link.options import LinkError
from p2p.link.peers import Peer

RECORD_VERSION = 1
MAX_RECORD_BYTES = 16 * 1024


class Record(msgspec.Struct):
    version: int
    peer: Peer | None = None


class Rendezvous:
    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder.expanduser()
        self._rank = rank
        self._own = self.folder / f"rank-{rank}.json"
        self.unreadable: dict[int, str] = {}

    def exchange(self, me: Peer) -> dict[int, Peer]:
        """Read every rank's record, then put ours in place if it is not there."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            found = {}
            for path in self.folder.iterdir():
                name = re.fullmatch(r"rank-(\d{1,3})\.json", path.name)
                if name and (peer := self._read(path, int(name[1]))):
                    found[int(name[1])] = peer
            if found.get(self._rank) != me:
                draft = self.folder / f".{me.id}.tmp"
                draft.write_bytes(msgspec.json.encode(Record(RECORD_VERSION, me)) + b"\n")
                draft.replace(self._own)
        except OSError as error:
            raise LinkError(
                f"cannot use P2P_RENDEZVOUS={self.folder}: {error.strerror}. "
                "Give a folder that every stage can read and write."
            ) from error
        return found

    def withdraw(self, own_id: str) -> None:
        peer = self._read(self._own, self._rank)
        if peer and peer.id == own_id:
            with suppress(OSError):
                self._own.unlink()

    def _read(self, path: Path, rank: int) -> Peer | None:
        self.unreadable.pop(rank, None)
        try:
            with path.open("rb") as file:
                record = msgspec.json.decode(file.read(MAX_RECORD_BYTES), type=Record)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            self.unreadable[rank] = f"{path} cannot be read ({error})"
            return None
        if record.version != RECORD_VERSION:
            self.unreadable[rank] = f"{path} has version {record.version}, not {RECORD_VERSION}"
            return None
        return record.peer
