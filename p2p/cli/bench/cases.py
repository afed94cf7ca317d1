"""What is measured: a system, the link between its stages, and a workload."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from p2p.cli.bench.runs import Run, Workload
from p2p.node.process import PYTHON
from p2p.settings import Settings

Kind = Literal["ring", "stock", "transformers"]


class Emulation(msgspec.Struct, frozen=True):
    """GPU stages: a stand-in takes the model's place."""

    step_s: float
    width: int = 5120
    recording: str | None = None  # of answers and drafts to replay, in place of random tokens
    draft_pass_s: float = 0.0


class Link(msgspec.Struct, frozen=True):
    """Between any two hosts."""

    rtt_ms: float = 0
    mbit_s: float | None = None
    jitter_ms: float = 0
    loss_percent: float = 0

    def __str__(self) -> str:
        parts = [f"{self.rtt_ms:g} ms"]
        parts += [f"{self.mbit_s:,g} Mbit/s"] if self.mbit_s else []
        parts += [f"{self.jitter_ms:g} ms jitter"] if self.jitter_ms else []
        parts += [f"{self.loss_percent:g}% loss"] if self.loss_percent else []
        return ", ".join(parts)


@dataclass(frozen=True, eq=False)
class System:
    """A set of processes. Cases that name the same object share them."""

    name: str
    settings: Settings
    stages: int = 1
    kind: Kind = "ring"
    cores: int = 1  # of each stage
    emulation: Emulation | None = None
    cut_of: "System | None" = None  # the ring whose cut it takes
    driver: tuple[str, ...] = (*PYTHON, "p2p.cli.bench.driver")  # the program on each host


@dataclass(frozen=True)
class Case:
    system: System
    workload: Workload
    link: Link | None = None  # None for one process, and for a real ring
    lockstep: bool = False

    @property
    def name(self) -> str:
        name = f"{self.system.name}, lockstep" if self.lockstep else self.system.name
        return f"{name} (emulated GPUs)" if self.system.emulation else name

    @property
    def depth(self) -> int | None:
        return 1 if self.lockstep else self.system.settings.steps_in_flight

    def __str__(self) -> str:
        load = f"{self.workload.requests:,} {self.workload.prompts}"
        return "; ".join(str(part) for part in (self.name, load, self.link) if part)


@dataclass
class Measured:
    """A case's runs, in the order of the rounds, or why it has none."""

    case: Case
    runs: list[Run] = field(default_factory=list)
    cut: tuple[int, ...] = ()
    error: str | None = None
    estimate: float | None = None  # the tokens per second that `p2p estimate` predicts
