"""Where a part can be had: the Hub, another member, or the leader.

Only a part whose hash the leader has given may come from another member.
"""

import logging
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from blake3 import blake3

from p2p.errors import P2PError
from p2p.protocol import messages
from p2p.protocol.pool_messages import Catalog, Want
from p2p.protocol.state import cleaned
from p2p.shards import parts
from p2p.shards.checkpoint import read_checkpoint
from p2p.shards.files import MIB, disk_errors
from p2p.shards.parts import Source
from p2p.shards.store import Cache

log = logging.getLogger(__name__)

DATA, ERROR = b"\0", b"\1"  # the first byte of an answer
_CHUNK_BYTES = MIB
_CHUNKS_ASKED = 4
_ANSWER_S = 300

Answer = Future[tuple[memoryview, bool]]  # and whether its path was direct
Ask = Callable[[str, bytes], Answer]


class Supplier(NamedTuple):
    name: str
    node: str | None
    key: str  # in the cache, of what it gives
    stream: Callable[[int], Iterator[bytes]]  # from this byte on


class Suppliers:
    def __init__(
        self,
        catalog: Catalog,
        leader: str,
        cache: Cache,
        ask: Ask,
        holders: Callable[[int], dict[str, str]],
        own: list[Source] | None = None,
    ) -> None:
        """`holders` names the members that have a part, by id and best first.

        The leader has its `own` sources, and loads the weights on its disk from where they are.
        """
        self._catalog, self._leader, self._cache = catalog, leader, cache
        self._ask, self._holders, self.own = ask, holders, own or []
        self.local = frozenset(
            number
            for number, source in enumerate(self.own)
            if source.file.header and source.file.tensors and source.is_here
        )
        self._shunned: set[str | None] = set()
        self._on_the_hub: dict[str, Source] | None = None
        self._opening = threading.Lock()

    def keys(self, number: int) -> list[str]:
        """With no hash, what a leader gave is kept apart from the Hub's: other pools use that."""
        catalog, part = self._catalog, self._catalog.parts[number]
        recipe = catalog.name, catalog.commit, part.name, part.size
        named = [blake3(repr((by, recipe)).encode()).hexdigest() for by in (None, self._leader)]
        return [part.blake3] if part.blake3 else named

    def of(self, number: int) -> Iterator[Supplier]:
        part, keys = self._catalog.parts[number], self.keys(number)
        if self.own:
            yield Supplier(self._catalog.name, None, keys[-1], self.own[number].stream)
            return
        if part.name.endswith(".safetensors") and (source := self._hub().get(part.name)):
            yield Supplier("the Hub", None, keys[0], source.stream)
        holders = self._holders(number) if part.blake3 else {}
        for node, name in (holders | {self._leader: "the leader"}).items():
            if node not in self._shunned:
                yield Supplier(name, node, keys[-1], partial(self._from_member, node, number))

    def shun(self, supplier: Supplier) -> None:
        if supplier.node is None:
            self._on_the_hub = {}
        elif supplier.node != self._leader:
            self._shunned.add(supplier.node)

    def read_own(self, number: int, start: int, size: int) -> bytes:
        if not self.own:
            raise P2PError("it does not have that part")
        return b"".join(self.own[number].stream(start, start + size))

    def _from_member(self, node: str, number: int, start: int) -> Iterator[bytes]:
        stop = self._catalog.parts[number].size
        asked: deque[tuple[int, Answer]] = deque()
        while asked or start < stop:
            while start < stop and len(asked) < _CHUNKS_ASKED:
                want = Want(self._catalog.id, number, start, min(_CHUNK_BYTES, stop - start))
                asked.append((want.size, self._ask(node, b"".join(messages.encode(want)))))
                start += want.size
            size, answer = asked.popleft()
            try:
                frame, _ = answer.result(_ANSWER_S)
            except TimeoutError:
                raise P2PError("it has stopped sending") from None
            if frame[:1] != DATA or len(frame) != 1 + size:
                said = bytes(frame[1:200]).decode(errors="replace") if frame[:1] == ERROR else ""
                raise P2PError(cleaned(said) or "it sent too much, or too little")
            yield bytes(frame[1:])

    def _hub(self) -> dict[str, Source]:
        """Only a model that is open to all: a leader must not get to run a member's private one."""
        catalog = self._catalog
        with self._opening:
            if self._on_the_hub is None:
                self._on_the_hub = {}
                if catalog.commit and re.fullmatch(r"\w[\w.-]*/[\w.-]+", catalog.name):
                    try:
                        self._on_the_hub = _open_on_the_hub(catalog, self._cache)
                    except P2PError as error:
                        log.info("fetching from the pool, and not from the Hub")
                        log.debug("%s", error)
            return self._on_the_hub


@disk_errors()
def _open_on_the_hub(catalog: Catalog, cache: Cache) -> dict[str, Source]:
    from huggingface_hub import constants

    from p2p.shards.hub import open_repo

    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    repo = open_repo(catalog.name, catalog.commit, cache, None)
    if not repo.is_online or not repo.is_open_to_all():
        raise P2PError("the Hub is out of reach, or the model is not open to all.")
    return {source.file.name: source for source in parts.weight_parts(read_checkpoint(repo))}
