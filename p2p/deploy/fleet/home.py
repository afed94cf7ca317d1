"""A fleet's folder: its lock, its status, and a folder with the log of each replica."""

import hashlib
import hmac
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from p2p import files, locks
from p2p.data.escaping import printable
from p2p.errors import P2PError
from p2p.transport.options import LinkOptions

_LOGS_KEPT = 20
_TAIL_BYTES = 16 * 1024
_LOCK_WAIT_S = 1  # `p2p fleet status` takes the lock for a moment


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def of(cls, config_path: str, name: str | None) -> "Home":
        """Without a name, a fleet is known by where its config lies."""
        if name is None:
            file = Path(config_path).expanduser().resolve()
            name = re.sub(r"[^A-Za-z0-9_-]", "_", file.stem)[:40] + f"-{_digest(file)[:8]}"
        return cls((files.state_folder() / "fleets" / name).resolve())

    @classmethod
    def all(cls) -> list["Home"]:
        return [cls(path) for path in sorted(files.state_folder().glob("fleets/*"))]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def tag(self) -> str:
        """What the comment of each of its SLURM jobs starts with."""
        return f"p2p-fleet:{_digest(self.path)[:16]}:"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @contextmanager
    def locked(self, wait_s: float = _LOCK_WAIT_S) -> Iterator[None]:
        held = ExitStack()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(locks.Lock(self.path / "lock", wait_s))
        except locks.Held as error:
            raise P2PError(
                f"the fleet {self.name} is already running{error.holder}: see `p2p fleet status`. "
                "For a second fleet, set another `name` in its config."
            ) from None
        except OSError as error:
            raise P2PError(
                f"cannot use {self.path}: {error.strerror}. Set XDG_STATE_HOME to another folder."
            ) from None
        with held:
            yield

    def is_running(self) -> bool:
        with suppress(P2PError), self.locked(0):
            return False
        return True

    def folder(self, replica: str) -> Path:
        return self.path / "replicas" / replica

    def log(self, replica: str) -> Path:
        return self.folder(replica) / "log"

    def replicas(self) -> list[str]:
        """All that have a folder, oldest first."""
        names = [path.name for path in self.path.glob("replicas/r*")]
        return sorted((name for name in names if name[1:].isdecimal()), key=lambda n: int(n[1:]))

    def add_replica(self, fingerprint: str, live: Collection[str]) -> str:
        """The new one's name. The oldest folders of those that have ended are removed."""
        names = self.replicas()
        name = f"r{int(names[-1][1:]) + 1 if names else 1}"
        files.replace(self.folder(name) / "fingerprint", fingerprint.encode())
        for ended in [each for each in names if each not in live][:-_LOGS_KEPT]:
            shutil.rmtree(self.folder(ended), ignore_errors=True)
        return name

    def fingerprint(self, replica: str) -> str | None:
        with suppress(OSError):
            return (self.folder(replica) / "fingerprint").read_text(errors="replace")
        return None

    def last_error(self, replica: str) -> str:
        """The first error near the end of its log, since the later ones follow from it."""
        try:
            with self.log(replica).open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                tail = file.read(_TAIL_BYTES).decode(errors="replace")
        except OSError:
            return ""
        found = re.search(r"^(?:\[rank \d+\] |\w+: )?(?:error|\w+Error): (.+)", tail, re.MULTILINE)
        return printable(found[1].strip())[:500] if found else ""

    def derived_key(self) -> str:
        """A key that a fleet started again can work out, from a secret that the user already has.

        The oldest key file is the one that every host with this home folder agrees on.
        """
        from p2p.transport import identity

        folder = files.state_folder() / "keys"
        if not any(folder.glob("*.key")):
            with identity.stage_key(LinkOptions(rank=0, world_size=1)):
                pass
        path = min(folder.glob("*.key"), key=lambda each: (each.stat().st_mtime_ns, each))
        try:
            secret = msgspec.json.decode(path.read_bytes(), type=identity.KeyFile).secret
        except (OSError, ValueError):
            raise P2PError(
                f"cannot read the key in {path}. Move it away, or set VLLM_API_KEY."
            ) from None
        return hmac.new(secret, f"p2p-fleet {self.name}".encode(), "sha256").hexdigest()


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()
