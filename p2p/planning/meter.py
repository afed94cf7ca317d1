"""What a ring has done since it started, from the stamps on its steps."""

from p2p.protocol.stamps import Trip


class Meter:
    """Running totals, with a list entry for each rank. For a period, subtract an earlier copy."""

    def __init__(self, stages: int) -> None:
        self.steps = 0
        self.sampled = 0
        self.tokens = 0  # prompt, generated and drafted
        self.host_s = 0.0  # rank 0's work outside its stage: scheduling and outputs
        self.recut(stages)

    def recut(self, stages: int) -> None:
        """The totals of each stage start again."""
        self.busy_s = [0.0] * stages
        self.sent_bytes = [0] * stages  # whole messages, without the transport's headers
        self.peak_bytes = [0] * stages
        self.peak_device_bytes = [0] * stages

    def add(self, trip: Trip) -> None:
        self.steps += 1
        self.tokens += trip.work.tokens
        self.sampled += trip.work.sampled
        for rank, (time, hop) in enumerate(zip(trip.times, trip.hops(), strict=True)):
            self.busy_s[rank] += time.busy_s
            self.sent_bytes[rank] += hop.size
            self.peak_bytes[rank] = time.peak_bytes
            self.peak_device_bytes[rank] = time.peak_device_bytes
