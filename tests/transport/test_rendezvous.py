"""Who may join through a folder."""

import os
import stat

import pytest

from p2p.transport import meeting, rendezvous
from p2p.transport.peers import Peer
from p2p.transport.rendezvous import Rendezvous
from tests.transport.stages import assert_linked, seed_id

A, B = Peer(seed_id(0)), Peer(seed_id(1))


@pytest.fixture
def become_another_user(monkeypatch):
    """For stages that start from then on. Only root could give the files away instead."""
    return lambda: monkeypatch.setattr(rendezvous, "_owner_of_new_files", lambda _: 54321)


def test_folders_and_records_are_private_whatever_the_umask(start, tmp_path):
    folder, umask = tmp_path / "meet/job", os.umask(0)
    try:
        assert_linked([start(rank=rank, world_size=2, rendezvous=folder) for rank in (0, 1)])
    finally:
        os.umask(umask)
    made = [folder.parent, folder, *folder.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in made] == [0o700, 0o700, 0o600, 0o600]


def test_another_users_record_counts_only_beside_a_roster(tmp_path, become_another_user):
    Rendezvous(tmp_path, 1).exchange(B)
    become_another_user()
    assert Rendezvous(tmp_path, 0).exchange(A) == {}
    assert Rendezvous(tmp_path, 0, private=False).exchange(A)[1] == B


def test_a_link_or_a_pipe_in_a_records_place_is_passed_over(tmp_path):
    Rendezvous(tmp_path / "elsewhere", 1).exchange(B)
    (tmp_path / "rank-1.json").symlink_to("elsewhere/rank-1.json")
    os.mkfifo(tmp_path / "rank-2.json")
    assert Rendezvous(tmp_path, 0).exchange(A) == {}


def test_a_stage_of_another_user_is_told_what_to_do(
    start, tmp_path, monkeypatch, become_another_user
):
    monkeypatch.setattr(meeting, "REFUSED_S", 0.2)
    monkeypatch.setattr(meeting, "LINGER_S", 0.1)
    Rendezvous(tmp_path, 0).exchange(A)
    become_another_user()
    error = start(rank=1, world_size=2, rendezvous=tmp_path).error()
    assert "rank-0.json belongs to another user" in error and "p2p roster init" in error
