"""A stage's secret key: derived from a seed, kept in a file, or fresh."""

import logging
import os
import secrets
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import iroh
import msgspec

from p2p.files import state_folder
from p2p.locks import Held, Lock
from p2p.transport.options import LinkError, LinkOptions

log = logging.getLogger(__name__)

MASK32 = 2**32 - 1
MAX_KEY_SLOTS = 64
CHACHA_DOUBLE_ROUND = (
    *((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)),
    *((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)),
)


class KeyFile(msgspec.Struct):
    version: Literal[1]
    secret: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


def id_of(secret: bytes) -> str:
    return iroh.SecretKey.from_bytes(secret).public().to_bytes().hex()


def key_from_seed(seed: int) -> bytes:
    """The first 32 bytes of Rust's `StdRng::seed_from_u64(seed)`, which prime-iroh uses.

    That is ChaCha12 keyed by PCG32. Python's libraries offer only the 20-round cipher.
    """
    key = []
    for _ in range(8):
        seed = (seed * 6364136223846793005 + 11634580027462260723) % 2**64
        key.append(_rotate_left((((seed >> 18) ^ seed) >> 27) & MASK32, 32 - (seed >> 59)))
    start = [*struct.unpack("<4I", b"expand 32-byte k"), *key, 0, 0, 0, 0]
    state = list(start)
    for a, b, c, d in CHACHA_DOUBLE_ROUND * 6:
        for total, term, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            state[total] = (state[total] + state[term]) & MASK32
            state[mixed] = _rotate_left(state[mixed] ^ state[total], bits)
    return struct.pack("<8I", *((state[i] + start[i]) & MASK32 for i in range(8)))


def _rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & MASK32


@contextmanager
def stage_key(options: LinkOptions, next_id: str | None = None) -> Iterator[bytes]:
    """This stage's secret key. A key file stays locked against other stages meanwhile."""
    if options.trusts_folder:
        if options.seed is not None or options.key_file:
            log.info("keys are fresh with P2P_RENDEZVOUS: IROH_SEED and P2P_KEY_FILE are not used")
        yield secrets.token_bytes(32)
    elif options.seed is not None:
        log.warning(
            "IROH_SEED is set: anyone who guesses the number has this stage's key, and can pose "
            "as it and read the prompts. Unset it to get a private key."
        )
        yield key_from_seed(options.seed)
    else:
        with ExitStack() as held:
            try:
                if options.roster and options.key_file:
                    secret = _listed_key(options.key_file, options, held)
                elif options.key_file:
                    secret = _named_key(options.key_file.expanduser(), held)
                else:
                    role = "member" if options.purpose == "pool" else f"rank{options.rank}"
                    secret = _default_key(role, next_id, held)
            except OSError as error:
                raise LinkError(
                    f"cannot keep this stage's key in {options.key_file or error.filename}: "
                    f"{error.strerror}. Set P2P_KEY_FILE to a file that you can write."
                ) from error
            yield secret


def new_key(path: Path) -> str:
    """Makes a key file, and returns its id."""
    with ExitStack() as held:
        return id_of(_named_key(path, held))


def _listed_key(path: Path, options: LinkOptions, held: ExitStack) -> bytes:
    rank = options.rank
    if not path.exists():
        raise LinkError(
            f"rank {rank} has no key in {path}. Copy it from where the roster was made, and check "
            "--keys and --first-rank."
        )
    if (secret := _claim(path, held)) is None:
        raise LinkError(f"rank {rank} is already running with {path}. Check --first-rank.")
    if id_of(secret) != options.roster[rank].id:
        raise LinkError(
            f"{path} is not the key of rank {rank} on this roster. Copy the roster and the keys "
            "from one `p2p roster init`."
        )
    return secret


def _named_key(path: Path, held: ExitStack) -> bytes:
    secret = _claim(path, held)
    if secret is None:
        raise LinkError(f"another running stage uses {path}. Give each its own P2P_KEY_FILE.")
    return secret


def _default_key(role: str, next_id: str | None, held: ExitStack) -> bytes:
    """The first key of this host and rank that no running stage holds.

    Each key has a note of the next stage that it last ran with, and a matching one goes first,
    so that two pipelines keep their ids in whichever order they restart.
    """
    stem = f"{socket.gethostname()}-{role}"
    slots = [state_folder() / "keys" / f"{stem}-{slot}.key" for slot in range(MAX_KEY_SLOTS)]

    def note(path: Path) -> Path:
        return path.with_suffix(f".next-{(next_id or '')[:16]}")

    for path in sorted(slots, key=lambda path: not note(path).exists()):
        if (secret := _claim(path, held)) is None:
            log.info("a running stage holds the key in %s: taking another", path)
            continue
        if next_id:
            for old in path.parent.glob(f"{path.stem}.next-*"):
                old.unlink(missing_ok=True)
            note(path).touch()
        log.debug("this node keeps its key in %s", path)
        return secret
    raise LinkError(f"all {MAX_KEY_SLOTS} default keys are in use. Set P2P_KEY_FILE.")


def _claim(path: Path, held: ExitStack) -> bytes | None:
    """Lock and read a key file, made first if need be. None if another stage holds it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    real = path.resolve()
    try:
        held.enter_context(Lock(real.with_name(f".{real.name}.lock")))
    except Held:
        return None
    except OSError as error:  # Keys are often mounted read-only.
        log.debug("%s cannot be locked: %s", path, error)
    if not path.exists():
        _create(path)
    with path.open("rb") as file:
        content, mode = file.read(4096), os.fstat(file.fileno()).st_mode
    if mode & 0o077:
        log.warning("other users can read the key in %s. Run: chmod 600 %s", path, path)
    try:
        return msgspec.json.decode(content, type=KeyFile).secret
    except (ValueError, msgspec.DecodeError):
        raise LinkError(
            f"{path} is not a key file of this version. Move it away to get a new key, "
            "or set P2P_KEY_FILE to another path."
        ) from None


def _create(path: Path) -> None:
    """The file appears whole, with mode 0600, and of two racing stages only one makes it."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(msgspec.json.encode(KeyFile(1, secrets.token_bytes(32))) + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
