"""What a leader knows of one member, and how far it relies on it. No I/O."""

from dataclasses import dataclass, field

from p2p.protocol.pool_messages import Orders, Presence

FAULTS_WITHIN_S = 3600
_FORGIVEN = 2  # faults, after which a member that is needed is still used at once
_SAME_FAULT_S = 5  # a neighbour reports the loss that the leader also sees
_SLOWER = 3.0
_SLOW_REPORTS = 5


@dataclass
class Member:
    name: str
    is_linked: bool = True
    presence: Presence | None = None
    orders: Orders = field(default_factory=Orders)
    faults: list[float] = field(default_factory=list)  # when it was lost, or its worker failed
    last_fault: str = ""
    believed: float = 1.0  # the share of its memory that is planned with
    slowdowns: dict[int, float] = field(default_factory=dict)  # by device, against its measure
    _slow_reports: dict[int, list[float]] = field(default_factory=dict)

    def blame(self, now_s: float, reason: str, is_a_link: bool = False) -> None:
        if is_a_link and self.faults and now_s - self.faults[-1] < _SAME_FAULT_S:
            return
        self.faults = [*(at for at in self.faults if now_s - at < FAULTS_WITHIN_S), now_s]
        self.last_fault = reason

    def is_usable(self, now_s: float) -> bool:
        presence = self.presence
        if not (presence and presence.machines) or presence.problem or presence.is_leaving:
            return False
        return self.resting_s(now_s) == 0

    def resting_s(self, now_s: float) -> float:
        """Each fault doubles the time for which even a pool that needs it goes without it."""
        if len(self.faults) <= _FORGIVEN:
            return 0
        return max(0.0, self.faults[-1] + min(2.0 ** len(self.faults), 300) - now_s)

    def is_trusted(self, now_s: float) -> bool:
        """Whether to give it layers that another could hold."""
        doubted_s = min(15 * 2 ** len(self.faults), FAULTS_WITHIN_S)
        return not self.faults or now_s - self.faults[-1] > doubted_s

    def time(self, device: int, slowness: float) -> bool:
        """Note a stage's time over what was planned. True once it has long been far too slow."""
        reports = self._slow_reports.pop(device, [])
        if slowness > _SLOWER:
            reports.append(slowness)
            if len(reports) == _SLOW_REPORTS:
                self.slowdowns[device] = self.slowdowns.get(device, 1) * min(reports)
                return True
            self._slow_reports[device] = reports
        return False
