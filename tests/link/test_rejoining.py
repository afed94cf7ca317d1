"""A ring that loses a stage forms again, over real links and with no engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from p2p.link.channel import Channel, RingBroken, StageLost
from p2p.link.identity import id_of, key_from_seed
from p2p.link.options import LinkOptions
from p2p.ring.messages import Call, Finish, Plan, encode
from tests.link.stages import free_ports


class Ring(ExitStack):
    """Each stage knows the next by its id and the address that it had at first."""

    def __init__(self, size, **options):
        super().__init__()
        self._options = {"relay": "off", "rejoin_timeout_s": 60} | options
        self._ports = free_ports(size)
        self._threads = self.enter_context(ThreadPoolExecutor(size))
        self.stages = [self.open(rank, port) for rank, port in enumerate(self._ports)]
        self.join()

    def open(self, rank, port=0):
        size = len(self._ports)
        after = (rank + 1) % size
        peer = f"{id_of(key_from_seed(after))}@127.0.0.1:{self._ports[after]}"
        options = LinkOptions(rank, size, peer, seed=rank, port=port, **self._options)
        return self.enter_context(Channel(options, lambda _: None))

    def join(self):
        list(self._threads.map(Channel.join, self.stages, timeout=60))
        self.stages[0].announce_ready()
        for stage in self.stages[1:]:
            self.stages[0].send(stage.rank, Plan((stage.rank,)))
            assert stage.receive(Plan).message == Plan((stage.rank,))

    def remove(self, rank):
        self.stages[rank].__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        for stage in self.stages[:rank] + self.stages[rank + 1 :]:
            with pytest.raises(StageLost, match=f"rank {rank} was interrupted"):
                while True:
                    stage.receive(Call)


@pytest.mark.parametrize(("size", "lost"), [(2, 1), (4, 2)])
def test_a_stage_that_returns_on_another_port_is_found_and_old_messages_are_gone(size, lost):
    with Ring(size) as ring:
        for rank in range(1, size):
            ring.stages[0].send(rank, Call("load", b"from before"))
        ring.remove(lost)
        ring.stages[0].tell_neighbours(Call("load", b"from meanwhile"))
        ring.stages[lost] = ring.open(lost)
        ring.join()
        assert (ring.stages[0].recoveries, ring.stages[0].loss) == (1, None)


def test_a_garbled_message_makes_a_running_ring_form_again():
    with Ring(3) as ring:
        ring.stages[1]._mesh.send(2, encode(Finish())[0], b"\xc1garbled")
        for stage in ring.stages:
            with pytest.raises(StageLost, match="rank 1 sent rank 2 a bad message"):
                stage.receive(Finish)
        ring.join()


def test_all_give_up_when_the_lost_stage_stays_away():
    with Ring(3, rejoin_timeout_s=1) as ring:
        ring.remove(1)
        for rank in (0, 2):
            with pytest.raises(RingBroken, match=r"rank 1 was interrupted.*gave up after 1 s"):
                ring.stages[rank].join()


def test_a_stage_that_is_busy_meets_the_others_all_the_same():
    with Ring(2) as ring:
        ring.remove(1)
        ring.open(1).join()
        deadline = time.monotonic() + 10
        while not ring.stages[0].is_linked:
            assert time.monotonic() < deadline
            time.sleep(0.01)
