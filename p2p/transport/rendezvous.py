"""A folder that all stages see, with one record for each rank.

A record is only a lead: it counts once its stage answers. So a record of an earlier run does no
harm, and nothing depends on a clock. Where the folder also says who may join, only the user's own
records count, so that others who can write there cannot take a stage's place.
"""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from p2p.transport.options import LinkError
from p2p.transport.peers import Peer

RECORD_VERSION = 1
MAX_RECORD_BYTES = 16 * 1024


class Record(msgspec.Struct):
    version: int
    peer: Peer | None = None


class Rendezvous:
    def __init__(self, folder: Path, rank: int, private: bool = True) -> None:
        self.folder = folder.expanduser()
        self._rank, self._private = rank, private
        self._own = self.folder / f"rank-{rank}.json"
        self.unreadable: dict[int, str] = {}
        self.foreign: set[int] = set()  # the unreadable records that are another user's

    def exchange(self, me: Peer) -> dict[int, Peer]:
        """Read every rank's record, then put ours in place if it is not there."""
        self.foreign = set()
        try:
            self._make_folder()
            found = {}
            for path in self.folder.iterdir():
                name = re.fullmatch(r"rank-(\d{1,3})\.json", path.name)
                if name and (peer := self._read(path, int(name[1]))):
                    found[int(name[1])] = peer
            if found.get(self._rank) != me:
                self._write(me)
        except OSError as error:
            raise LinkError(
                f"cannot use P2P_RENDEZVOUS={self.folder}: {error.strerror}. "
                "Give a folder that every stage can read and write, and run them as one user."
            ) from error
        return found

    def withdraw(self, own_id: str) -> None:
        peer = self._read(self._own, self._rank)
        if peer and peer.id == own_id:
            with suppress(OSError):
                self._own.unlink()

    def _make_folder(self) -> None:
        if not self.folder.is_dir():
            for each in (*reversed(self.folder.parents), self.folder):
                each.mkdir(0o700 if self._private else 0o777, exist_ok=True)

    @cached_property
    def _user(self) -> int:
        return _owner_of_new_files(self.folder)

    def _write(self, me: Peer) -> None:
        draft = self.folder / f".{secrets.token_hex(8)}.tmp"
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if self._private else 0o644
        try:
            with os.fdopen(os.open(draft, flags, mode), "wb") as file:
                file.write(msgspec.json.encode(Record(RECORD_VERSION, me)) + b"\n")
            draft.replace(self._own)
        finally:
            draft.unlink(missing_ok=True)

    def _read(self, path: Path, rank: int) -> Peer | None:
        self.unreadable.pop(rank, None)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            with os.fdopen(os.open(path, flags), "rb") as file:
                if self._private and os.fstat(file.fileno()).st_uid != self._user:
                    raise PermissionError
                record = msgspec.json.decode(file.read(MAX_RECORD_BYTES) or b"", type=Record)
        except PermissionError:
            self.unreadable[rank] = f"{path} belongs to another user"
            if self._private:
                self.foreign.add(rank)
            return None
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            self.unreadable[rank] = f"{path} cannot be read ({error})"
            return None
        if record.version != RECORD_VERSION:
            self.unreadable[rank] = f"{path} has version {record.version}, not {RECORD_VERSION}"
            return None
        return record.peer


def _owner_of_new_files(folder: Path) -> int:
    """Not the process's own uid, which NFS and containers may map to another."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid
