"""Starts and stops replicas. They outlive a fleet that is killed, and can be found again."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Job:
    """A replica's process or SLURM job, which has not ended."""

    where: str
    waits_for: str | None = None  # why it has no devices yet
    left_s: int | None = None  # until its time limit
    is_ending: bool = False


class Launcher(Protocol):
    """All but `is_alive` may block, and are called by one thread at a time."""

    devices: int  # of one replica
    most: int  # replicas that can run at once
    look_every_s: float

    def start(self, name: str) -> Job: ...

    def stop(self, name: str) -> None:
        """Asks it to end. It is called again after each look that still finds it."""

    def look(self) -> dict[str, Job]:
        """This fleet's replicas by name, whichever run of it started them."""

    def is_alive(self, name: str) -> bool:
        """False if it is known to have ended, which frees its port for anyone."""

    def ending(self, name: str) -> str:
        """How it ended, in a few words."""
