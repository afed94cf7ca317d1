"""Tells a member's user what their machine offers, holds and does."""

import logging
import time
from collections.abc import Sequence

from tqdm import tqdm

from p2p.protocol.pool_messages import Catalog, Machine, Presence
from p2p.protocol.state import cleaned
from p2p.shards.files import MIB, size_text

log = logging.getLogger(__name__)

_LOG_EVERY_S = 30  # where there is no terminal for a bar


class Narrator:
    """A leader's own log says most of this already, for every member."""

    def __init__(self) -> None:
        self._role = self._loading = ""
        self._bar: tqdm | None = None
        self._logged_at = 0.0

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
            self.close()
            if (left := now.total_bytes - now.done_bytes) > MIB:
                log.info("downloading %s", size_text(left))
                sizes = {"total": now.total_bytes, "initial": now.done_bytes}
                self._bar = tqdm(**sizes, unit="B", unit_scale=True, disable=None, leave=False)
                self._logged_at = time.monotonic()
        if self._bar is None:
            return
        self._bar.update(now.done_bytes - self._bar.n)
        if self._bar.disable and time.monotonic() - self._logged_at > _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            log.info("downloaded %s of %s", size_text(now.done_bytes), size_text(now.total_bytes))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
