"""A ring that loses a stage forms again, over real links and with no engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from p2p.transport.channel import Channel, RingBroken, StageLost

from p2p.protocol.messages import Call, Finish, Plan, encode
from p2p.transport import meeting
from p2p.transport.identity import new_key
from p2p.transport.options import LinkError, LinkOptions, Listed
from tests.transport.stages import free_ports, seed_id


class Ring(ExitStack):
    """Each stage knows the next by its id and the address that it had at first."""

    def __init__(self, size, **options):
        super().__init__()
        self._options = {"relay": "off", "rejoin_timeout_s": 60} | options
        self.ports = free_ports(size)
        self._threads = self.enter_context(ThreadPoolExecutor(size))
        self.stages = [self.open(rank, port) for rank, port in enumerate(self.ports)]
        self.join()

    def open(self, rank, port=0, **changes):
        size = len(self.ports)
        after = (rank + 1) % size
        peer = f"{seed_id(after)}@127.0.0.1:{self.ports[after]}"
        fields = {"peers": peer, "seed": rank, "port": port} | self._options | changes
        options = LinkOptions(rank, size, **fields)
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


@pytest.mark.parametrize(("size", "lost"), [(2, 0), (4, 2)])
def test_a_replacement_with_a_key_of_its_own_is_told_what_to_do(size, lost, monkeypatch, caplog):
    monkeypatch.setattr(meeting, "REFUSED_S", 0.2)
    monkeypatch.setattr(meeting, "LINGER_S", 0.1)
    with Ring(size) as ring:
        ring.stages[lost].leave("It was stopped.")
        ring.stages[lost].__exit__(None, None, None)
        with pytest.raises(LinkError, match=f"rank {lost} .*{seed_id(lost)[:10]}.*P2P_KEY_FILE"):
            ring.open(lost, seed=None, join_timeout_s=20).join()
        assert f"it says it is rank {lost}, but that has the id {seed_id(lost)}" in caplog.text
        ring.stages[lost] = ring.open(lost)
        ring.join()


def test_a_replacement_with_the_key_of_another_roster_is_told_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(meeting, "REFUSED_S", 0.2)
    monkeypatch.setattr(meeting, "LINGER_S", 0.1)
    with Ring(2) as ring:
        ring.remove(1)
        key = tmp_path / "stage-1.key"
        roster = Listed(seed_id(0), (f"127.0.0.1:{ring.ports[0]}",)), Listed(new_key(key))
        other = {"roster": roster, "key_file": key, "seed": None, "peers": None}
        with pytest.raises(LinkError, match="the roster and key that the ring was started with"):
            ring.open(1, join_timeout_s=20, **other).join()


@pytest.mark.slow
def test_a_new_key_is_let_in_once_the_stage_before_is_started_with_its_id():
    with Ring(3) as ring:
        ring.remove(2)
        ring.stages[1].__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        (port,) = free_ports(1)
        ring.stages[2] = ring.open(2, port, seed=7)
        ring.stages[1] = ring.open(1, peers=f"{seed_id(7)}@127.0.0.1:{port}")
        ring.join()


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
