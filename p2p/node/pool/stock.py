"""The parts of the pool's model that this machine has, and the fetching of those that it wants."""

import errno
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from p2p.errors import P2PError
from p2p.locks import Lock
from p2p.node.pool.suppliers import Supplier, Suppliers
from p2p.protocol.pool_messages import Catalog, Want
from p2p.shards.part_cache import NoRoom, PartCache
from p2p.shards.verify import hash_start
from p2p.shards.write import FILES_AT_ONCE

log = logging.getLogger(__name__)

RETRY_S = 60  # after a problem
_ROUNDS = 3  # of asking every supplier for a part


class _Unwanted(Exception):
    pass


class Stock:
    """Its threads call `on_change` whenever a part arrives or cannot."""

    def __init__(
        self,
        catalog: Catalog,
        cache: PartCache,
        suppliers: Suppliers,
        on_change: Callable[[], None],
    ) -> None:
        self.catalog, self.suppliers = catalog, suppliers
        self.cache, self._on_change = cache, on_change
        self.fetched_bytes = 0
        self.complaint = ""
        self._problem, self._problem_at = "", -math.inf
        self._needed: list[int] = []
        self._spare: list[int] = []
        self._borrowed: list[int] = []
        self._refusal = ""  # of those
        self._fetching: dict[int, int] = {}  # how much of each is here
        self._changed = threading.Condition()
        self._is_closed = self._is_noted = False
        self._keys = {n: key for n in range(len(catalog.parts)) if (key := self._find(n))}
        self.held = frozenset(self._keys) | suppliers.local
        for _ in range(FILES_AT_ONCE):
            threading.Thread(target=self._work, name="p2p-fetch", daemon=True).start()

    @property
    def problem(self) -> str:
        return self._problem if time.monotonic() - self._problem_at < RETRY_S else ""

    def want(self, needed: Sequence[int], spare: Sequence[int]) -> None:
        """The `spare` ones come last, and only while there is room."""
        with self._changed:
            self._touch(needed)
            self._needed, self._spare = list(needed), list(spare)
            self._recount()

    def borrow(self, numbers: Sequence[int]) -> None:
        """Wait for parts that are wanted as spare ones are, until the next call."""
        with self._changed:
            self._keys = {n: key for n, key in self._keys.items() if self.path(n).exists()}
            self._touch(numbers)
            self._borrowed, self._refusal = list(numbers), ""
            self._recount()
            self._changed.wait_for(lambda: self.held.issuperset(numbers) or self._refusal)
            if not self.held.issuperset(numbers):
                raise P2PError(self._refusal)

    def _touch(self, numbers: Sequence[int]) -> None:
        for number in self._keys.keys() & set(numbers):
            try:
                os.utime(self.path(number))
            except FileNotFoundError:  # The cache was cleared.
                del self._keys[number]
            except OSError:
                pass

    @property
    def _optional(self) -> list[int]:
        return self._borrowed + self._spare

    def progress(self) -> tuple[int, int]:
        """Bytes that are here, of those that it is fetching: first the needed, then the spare."""
        for wanted in (self._needed, self._spare):
            if not self.held.issuperset(wanted):
                sizes = {number: self.catalog.parts[number].size for number in wanted}
                done = sum(
                    s if n in self.held else self._fetching.get(n, 0) for n, s in sizes.items()
                )
                return done, sum(sizes.values())
        return 0, 0

    def path(self, number: int) -> Path:
        return self.cache.path(self._keys[number])

    def read(self, want: Want) -> bytes:
        """For another member."""
        if want.catalog != self.catalog.id or want.part not in range(len(self.catalog.parts)):
            raise P2PError("it has another model")
        assert want.part is not None
        if want.part not in self._keys:
            return self.suppliers.read_own(want.part, want.start, want.size)
        with self.path(want.part).open("rb") as file:
            return os.pread(file.fileno(), want.size, want.start)

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._needed, self._spare = True, [], []
            self._borrowed, self._refusal = [], "the pool has ended."
            self._changed.notify_all()

    def _find(self, number: int) -> str | None:
        return next(
            filter(lambda k: self.cache.path(k).is_file(), self.suppliers.keys(number)), None
        )

    def _recount(self) -> None:
        self.held = frozenset(self._keys) | self.suppliers.local
        self._changed.notify_all()

    def _next(self) -> int | None:
        # What is spare waits, so that it takes none of the link from what is needed.
        wanted = self._optional if self.held.issuperset(self._needed) else self._needed
        return next((n for n in wanted if n not in self.held and n not in self._fetching), None)

    def _work(self) -> None:
        while True:
            with self._changed:
                while (number := None if self.problem else self._next()) is None:
                    if self._is_closed:
                        return
                    self._changed.wait(RETRY_S / 10)
                self._fetching[number] = 0
            key = None
            try:
                key = self._fetch(number)
            except _Unwanted:
                pass
            except (OSError, P2PError) as error:
                self._fail(number, error)
            with self._changed:
                del self._fetching[number]
                self._keys |= {number: key} if key else {}
                self._recount()
            self._on_change()

    def _fail(self, number: int, error: Exception) -> None:
        text = str(error)
        if isinstance(error, OSError):
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            text = f"cannot keep weights in {self.cache.folder}: {error.strerror}."
            text += " Free some of its disk, or set CACHE_DIR to another." * is_full
        if number in self._needed:
            self._problem, self._problem_at = text, time.monotonic()
        elif number in self._borrowed:
            self._borrowed, self._refusal = [], text
        elif self._spare:
            log.log(logging.DEBUG if isinstance(error, NoRoom) else logging.WARNING, "%s", text)
            self._spare = []

    def _fetch(self, number: int) -> str:
        part, trouble = self.catalog.parts[number], ""
        self._note_model()
        # Members on one machine may share a cache.
        with Lock(self.cache.path(f".{self.suppliers.keys(number)[0]}.lock"), math.inf):
            if key := self._find(number):
                return key
            for attempt in range(_ROUNDS):
                time.sleep(attempt)
                for supplier in self.suppliers.of(number):
                    # Spare parts may push out only those of other models.
                    kept = self._needed if number in self._needed else self._needed + self._optional
                    keep = {key for each in kept for key in self.suppliers.keys(each)}
                    with self.cache.room_for(supplier.key, part.size, keep):
                        try:
                            if self._copy(number, supplier):
                                return supplier.key
                            trouble = f"{supplier.name} sent wrong bytes"
                        except P2PError as error:
                            trouble = f"{supplier.name}: {error}"
                            log.debug("fetching %s from %s", part.name, trouble)
        raise P2PError(f"cannot fetch {part.name} of {self.catalog.name}. {trouble}.")

    def _copy(self, number: int, supplier: Supplier) -> bool:
        """It goes on from whatever an earlier attempt left. False if the hash is wrong."""
        part, draft = self.catalog.parts[number], self.cache.draft(supplier.key)
        with draft.open("ab") as file:
            began = min(file.tell(), part.size)
            file.truncate(began)
            digest, self._fetching[number] = hash_start(draft, began), began
            for chunk in self._while_wanted(number, supplier.stream(began)):
                file.write(chunk)
                digest.update(chunk)
                self._fetching[number] += len(chunk)
                self.fetched_bytes += len(chunk)
            file.flush()
            os.fsync(file.fileno())
        if self._fetching[number] == part.size and part.blake3 in (None, digest.hexdigest()):
            draft.replace(self.cache.path(supplier.key))
            return True
        draft.unlink()
        if began:  # The wrong bytes may have been another's.
            return self._copy(number, supplier)
        if supplier.node is not None:
            self.complaint = f"{supplier.name} sent wrong bytes of the model's weights."
            log.warning("%s", self.complaint)
        self.suppliers.shun(supplier)
        return False

    def _while_wanted(self, number: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            is_whole = self._fetching[number] == self.catalog.parts[number].size
            if not (is_whole or number in self._needed or number in self._optional):
                raise _Unwanted

    def _note_model(self) -> None:
        if not self._is_noted:
            self._is_noted = True
            keys = [k for n in range(len(self.catalog.parts)) for k in self.suppliers.keys(n)]
            with suppress(P2PError):
                self.cache.note(self.catalog.id, self.catalog.name, keys)
