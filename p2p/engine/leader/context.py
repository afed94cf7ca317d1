"""What the scheduler's engine is built from."""

from dataclasses import dataclass
from typing import Any

from p2p.engine.leader.ring import Ring
from p2p.engine.leader.watchdog import Progress
from p2p.settings import Settings


@dataclass(frozen=True)
class Leader:
    settings: Settings
    config: Any  # vLLM's
    split: tuple[int, ...]
    ring: Ring | None  # None with one stage
    progress: Progress  # of one stage alone

    def is_whole(self) -> bool:
        return self.ring is None or self.ring.loss is None
