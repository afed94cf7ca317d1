"""What a pool's leader keeps on disk. `p2p pool` reads and changes it, running leader or not."""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from p2p import files
from p2p.errors import P2PError
from p2p.locks import Held, Lock
from p2p.protocol.status import POOL_STATUS_VERSION, PoolStatus
from p2p.shards.files import disk_errors
from p2p.transport.invitation import SECRET_BYTES, Invitation

VERSION = 1
STALE_S = 10  # a running leader writes its status more often
_EDIT_WAIT_S = 20


class Placed(msgspec.Struct):
    node: str
    layers: int
    device: int
    kv_bytes: int


class Switch(msgspec.Struct):
    model: str
    revision: str | None


class Record(msgspec.Struct, kw_only=True):
    version: int = VERSION
    key: bytes = msgspec.field(default_factory=lambda: secrets.token_bytes(32))
    secret: bytes = msgspec.field(default_factory=lambda: secrets.token_bytes(SECRET_BYTES))
    # As the leader last ran.
    id: str = ""
    port: int = 0
    addresses: tuple[str, ...] = ()
    relay: str | None = None
    relay_mode: str = "default"
    invite_file: str | None = None
    # Names by id, the longest unseen first. A member needs no invitation to come back.
    members: dict[str, str] = {}
    removed: dict[str, str] = {}
    # The latest plan, and the model that it was for.
    catalog: str = ""
    stages: list[Placed] = []
    switch: Switch | None = None  # asked for, and not yet begun

    def __repr__(self) -> str:
        return f"Record({self.id})"

    @property
    def invitation(self) -> str:
        key = bytes.fromhex(self.id)
        return Invitation(key, self.secret, self.addresses, self.relay, self.relay_mode).text

    def write_invitation(self) -> None:
        if self.invite_file:
            files.replace(Path(self.invite_file), f"{self.invitation}\n".encode(), 0o600)

    def remove(self, node: str) -> None:
        """It still has the invitation, with which it could come back under another key."""
        self.removed[node] = self.members.pop(node, node[:10])
        self.revoke_invitation()

    def revoke_invitation(self) -> None:
        self.secret = secrets.token_bytes(SECRET_BYTES)


class Home:
    def __init__(self, name: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise P2PError(f"--pool is {name[:80]!r}. Give a name of letters, digits, . _ and -.")
        self.name, self.folder = name, files.state_folder() / "pools" / name
        self.record_file, self.status_file = self.folder / "pool.json", self.folder / "status.json"

    @contextmanager
    def leading(self) -> Iterator[None]:
        with disk_errors():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with disk_errors():
                lock = Lock(self.folder / ".leader.lock").__enter__()
        except Held as held:
            raise P2PError(
                f"the pool {self.name!r} has a leader already{held.holder}. Stop that one, or "
                "start another pool with --pool NAME."
            ) from None
        try:
            self.status_file.unlink(missing_ok=True)
            yield
        finally:
            self.status_file.unlink(missing_ok=True)
            lock.__exit__()

    def read(self) -> Record | None:
        return files.read_record(self.record_file, Record, VERSION)

    def led(self) -> Record:
        if (record := self.read()) is None or not record.id:
            raise P2PError(
                f"no pool named {self.name!r} has been led from here. Run this where "
                "`p2p serve --invite` runs, as the same user."
            )
        return record

    @contextmanager
    def editing(self) -> Iterator[Record]:
        with disk_errors(), Lock(self.folder / ".record.lock", _EDIT_WAIT_S):
            record = self.read() or Record()
            yield record
            files.write_record(self.record_file, record, 0o600)

    def status(self) -> PoolStatus | None:
        """None unless the leader runs."""
        status = files.read_record(self.status_file, PoolStatus, POOL_STATUS_VERSION)
        return status if status and time.time() - status.at < STALE_S else None
