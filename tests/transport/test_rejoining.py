"""Stages that lose one link open it again, over real iroh, and keep the others."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from p2p.transport import meeting
from p2p.transport.heartbeat import Silence
from p2p.transport.identity import new_key
from p2p.transport.mesh import Mesh
from p2p.transport.options import LinkError, LinkOptions, Listed
from tests.transport.stages import PATIENCE_S, eventually, free_ports, seed_id


class Stage:
    def __init__(self, options):
        self.options, self.linked, self.ever_linked = options, set(), []
        self.frames = queue.SimpleQueue()
        self.mesh = Mesh(options, self._frame, self._lost, self._link, self.frames.put)

    def seek(self, is_on):
        self.mesh.loop.call_soon_threadsafe(self.mesh.seek, is_on)

    def _frame(self, rank, frame):
        self.frames.put((rank, bytes(frame)))

    def _link(self, rank, _id):
        self.linked.add(rank)
        self.ever_linked.append(rank)

    def _lost(self, rank, _reason):
        self.linked.remove(rank)


class Ring(ExitStack):
    """Each stage knows the next by its id and the address that it had at first, or by a folder."""

    def __init__(self, size, folder=None):
        super().__init__()
        self.ports, self._folder = free_ports(size), folder
        self._threads = self.enter_context(ThreadPoolExecutor(size + 2))
        self.stages = [None] * size
        for rank, port in enumerate(self.ports):
            self.start(rank, port)
        self.assert_whole()

    def open(self, rank, port=0, **changes):
        size = len(self.ports)
        after = (rank + 1) % size
        peer = f"{seed_id(after)}@127.0.0.1:{self.ports[after]}"
        way = {"rendezvous": self._folder} if self._folder else {"peers": peer, "seed": rank}
        stage = Stage(LinkOptions(rank, size, **{"port": port, "relay": "off"} | way | changes))
        self.enter_context(stage.mesh)
        return stage

    def start(self, rank, port=0, **changes):
        stage = self.stages[rank] = self.open(rank, port, **changes)
        stage.seek(True)
        self._threads.submit(stage.mesh.join)

    def assert_whole(self):
        eventually(lambda: all(each.linked == each.options.linked_ranks for each in self.stages))
        for rank, stage in enumerate(self.stages):
            stage.seek(False)
            for other in stage.linked:
                stage.mesh.send(other, b"hello")
                assert self.stages[other].frames.get(timeout=PATIENCE_S) == (rank, b"hello")

    def remove(self, *ranks):
        for rank in ranks:
            self.stages[rank].mesh.close()
        for stage in self.stages:
            if stage.options.rank not in ranks:
                eventually(lambda stage=stage: not stage.linked & set(ranks))
                stage.seek(True)


@pytest.mark.parametrize("by_folder", [False, True])
@pytest.mark.parametrize(("size", "lost"), [(2, 1), (3, 0), (5, 2)])
def test_a_stage_that_returns_on_another_port_is_found_and_no_other_link_is_opened_again(
    size, lost, by_folder, tmp_path
):
    with Ring(size, tmp_path if by_folder else None) as ring:
        ring.remove(lost)
        for stage in ring.stages:
            stage.ever_linked.clear()
        ring.start(lost)
        ring.assert_whole()
        others = [stage for stage in ring.stages if stage.options.rank != lost]
        assert {rank for stage in others for rank in stage.ever_linked} == {lost}


@pytest.mark.parametrize(("size", "lost"), [(2, 0), (4, 2)])
def test_a_replacement_with_a_key_of_its_own_is_told_what_to_do(size, lost, monkeypatch, caplog):
    monkeypatch.setattr(meeting, "REFUSED_S", 0.2)
    monkeypatch.setattr(meeting, "LINGER_S", 0.1)
    with Ring(size) as ring:
        ring.remove(lost)
        with pytest.raises(LinkError, match=f"rank {lost} .*{seed_id(lost)[:10]}.*P2P_KEY_FILE"):
            ring.open(lost, seed=None, join_timeout_s=20).mesh.join()
        assert f"it says it is rank {lost}, but that has the id {seed_id(lost)}" in caplog.text
        ring.start(lost)
        ring.assert_whole()


def test_a_replacement_with_the_key_of_another_roster_is_told_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(meeting, "REFUSED_S", 0.2)
    monkeypatch.setattr(meeting, "LINGER_S", 0.1)
    with Ring(2) as ring:
        ring.remove(1)
        key = tmp_path / "stage-1.key"
        roster = Listed(seed_id(0), (f"127.0.0.1:{ring.ports[0]}",)), Listed(new_key(key))
        other = {"roster": roster, "key_file": key, "seed": None, "peers": None}
        with pytest.raises(LinkError, match="the roster and key that the ring was started with"):
            ring.open(1, join_timeout_s=20, **other).mesh.join()


def test_a_new_key_is_let_in_once_the_stage_before_is_started_with_its_id():
    with Ring(3) as ring:
        ring.remove(1, 2)
        (port,) = free_ports(1)
        ring.start(2, port, seed=7)
        ring.start(1, peers=f"{seed_id(7)}@127.0.0.1:{port}")
        ring.assert_whole()


def test_a_link_is_given_longer_the_slower_and_less_steady_it_has_been():
    silence = Silence(2, 10)
    assert [silence.limit_s(rtt_s) for rtt_s in (0.1, 0.5, 5)] == [2, 4, 10]
    for heard in (False, False, False, False, True):
        silence.tick(0.25, heard)
    assert (silence.lasted_s, silence.limit_s(0.1)) == (0, 6)
    silence.tick(3 * 3600, True)
    assert silence.limit_s(0.1) == 2
