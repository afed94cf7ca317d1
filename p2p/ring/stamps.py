"""What each stage writes on a step as it passes. Part of the protocol, like `messages`."""

from p2p.ring.wire import Seconds, Wire


class StageTime(Wire):
    """Durations on one stage's own clock."""

    busy_s: Seconds
    held_s: Seconds  # from arrival to departure, queueing included
