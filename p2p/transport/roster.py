"""What a stage knows of the ring, and whom it believes. No I/O."""

from p2p.transport.options import LinkOptions
from p2p.transport.peers import Peer


class Roster:
    def __init__(self, options: LinkOptions, own_id: str) -> None:
        self._options = options
        self._own_id = own_id
        # From the user or the rendezvous folder. These stages may not be running.
        self.given: dict[int, Peer] = {}
        # From the next stage: itself and those after it that have answered, ending with us.
        self.ahead: list[Peer] = []
        # The ring as it was before it broke.
        self.former: dict[int, Peer] = {}

    def renewed(self) -> "Roster":
        """For the next meeting of the same stages."""
        roster = Roster(self._options, self._own_id)
        roster.given, roster.former = self.given, self.former | self.learned()
        return roster

    @property
    def closed(self) -> bool:
        """Whether each stage has reached its next, all the way round to this one."""
        return len(self.ahead) == self._options.world_size and self.ahead[-1].id == self._own_id

    def shared(self, me: Peer) -> list[Peer]:
        return [me, *self.ahead[: self._options.world_size - 1]]

    def learn(self, called: Peer, told: list[Peer]) -> None:
        """Take the next stage's roster, adding the address at which we reached it."""
        if told and told[0].id == called.id:
            self.ahead = [called.merged(told[0]), *told[1 : self._options.world_size]]

    def learned(self) -> dict[int, Peer]:
        size, first = self._options.world_size, self._options.next_rank
        return {(first + step) % size: peer for step, peer in enumerate(self.ahead[: size - 1])}

    def peer(self, rank: int) -> Peer | None:
        given, learned = self.given.get(rank), self.learned().get(rank)
        if given and learned and given.id == learned.id:
            return given.merged(learned)
        return learned or given or self.former.get(rank)

    def typed_address(self, rank: int) -> str | None:
        """As in ID@HOST:PORT. Of several addresses, most may be another host's."""
        given = None if self._options.trusts_folder else self.given.get(rank)
        return given.addresses[0] if given and len(given.addresses) == 1 else None

    def rank_of(self, peer_id: str) -> int | None:
        """None for a stranger. Once the ring has closed, only those on it count."""
        known = [*self.learned().items()]
        if not self.closed:
            known += [*self.given.items(), *self.former.items()]
        return next((rank for rank, peer in known if peer.id == peer_id), None)

    def conflict(self) -> str | None:
        """Where the user's list of all stages differs from the ring as it is."""
        if not self._options.trusts_folder:
            for rank, peer in self.learned().items():
                if rank in self.given and self.given[rank].id != peer.id:
                    return (
                        f"{self._options.listed_by} differs: rank {self._options.rank} lists "
                        f"{self.given[rank].id} as rank {rank}, but rank "
                        f"{(rank - 1) % self._options.world_size} has {peer.id}. "
                        "Give every stage the same list."
                    )
        return None

    def gap(self) -> str:
        """What keeps the ring open, once the next stage has answered."""
        size = self._options.world_size
        last = (self._options.rank + len(self.ahead)) % size
        if len(self.ahead) == size:
            return f"rank {(last - 1) % size}, which has met another rank {last} ({self.ahead[-1]})"
        return f"rank {last} to reach rank {(last + 1) % size}"
