"""Tells a member's user what their machine offers, holds and does."""

import logging
from collections.abc import Sequence

from tqdm import tqdm

from p2p.protocol.pool_messages import Catalog, Machine, Presence
from p2p.protocol.state import cleaned
from p2p.shards.files import MIB, progress, size_text

log = logging.getLogger(__name__)


class Narrator:
    """A leader's own log says most of this already, for every member."""

    def __init__(self) -> None:
        self._role = self._loading = ""
        self._bar: tqdm | None = None

    def offers(self, machines: Sequence[Machine]) -> None:
        for machine in machines:
            offered, rate = size_text(machine.offered_bytes), machine.bytes_per_s / 1e9
            log.info("this machine offers %s on its %s, at %.0f GB/s", offered, machine.name, rate)

    def role(self, role: str, catalog: Catalog, leads: bool) -> None:
        text = cleaned(f"{catalog.name}: this machine {role}")
        if role and text != self._role and not leads:
            log.info("%s", text)
        self._role = text

    def presence(self, now: Presence, before: Presence, leads: bool) -> None:
        if now.problem and now.problem != before.problem and not leads:
            log.warning("%s", now.problem)
        if now.doing != self._loading and now.doing.startswith("loading"):
            self._loading = now.doing
            log.info("%s", now.doing)
        if now.total_bytes != before.total_bytes:
            if self._bar is not None and not now.total_bytes and not now.problem:
                self._bar.update(before.total_bytes - self._bar.n)
            self.close()
            if now.total_bytes - now.done_bytes > MIB:
                log.info("downloading %s", size_text(now.total_bytes - now.done_bytes))
                self._bar = progress("weights", now.total_bytes)
        if self._bar is not None:
            self._bar.update(now.done_bytes - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
