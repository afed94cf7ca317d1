import os

import pytest

from p2p.errors import P2PError
from p2p.pipeline import devices
from p2p.pipeline.devices import Share, pick, share_out

UUIDS = ["GPU-5c1f0c5e-aaaa", "GPU-09b7d3e2-bbbb", "MIG-77e0a1c4-cccc"]


@pytest.fixture
def with_gpus(monkeypatch):
    monkeypatch.setattr(devices.cpu, "is_needed", lambda: False)
    monkeypatch.setattr(devices, "count_nvidia_gpus", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize(
    ("listed", "local_rank", "taken"),
    [
        (",".join(UUIDS), 1, UUIDS[1]),
        ("3, 1", 1, "1"),
        (None, 2, "2"),
        ("5", 3, "5"),  # one device for each task
        ("2,3", None, "2,3"),
    ],
)
def test_local_rank_picks_among_the_gpus_given(with_gpus, monkeypatch, listed, local_rank, taken):
    if listed is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    pick(devices.visible_gpus(), local_rank).take()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == taken


def test_a_local_rank_past_the_gpus_is_refused():
    with pytest.raises(P2PError, match="LOCAL_RANK is 3, but only 3 GPUs"):
        pick(UUIDS, 3)


def test_local_rank_means_nothing_without_a_gpu():
    assert pick([], 2) == Share()


def test_stages_get_a_gpu_each_or_share_with_their_neighbours():
    assert share_out(2, UUIDS, [0]) == [Share(UUIDS[0]), Share(UUIDS[1])]
    assert share_out(3, ["0", "1"], [0]) == [Share("0", 2), Share("0", 2), Share("1", 1)]


def test_without_gpus_stages_share_out_the_cores():
    assert [s.cores for s in share_out(2, [], [2, 3, 5, 8, 9])] == [(2, 3), (5, 8, 9)]
    assert [s.cores for s in share_out(3, [], [0, 1])] == [(0,), (1,), (0,)]


def test_stages_with_several_workers_get_gpus_of_their_own():
    gpus = list("01234")
    assert share_out(2, gpus, [0], 2) == [Share("0,1"), Share("2,3")]
    assert [pick(gpus, local_rank, 2).gpu for local_rank in (0, 1)] == ["0,1", "2,3"]
    assert pick(gpus[:2], 1, 2) == Share()
    assert [s.cores for s in share_out(2, [], [0, 1], 2)] == [(0,), (1,)]


def test_too_few_gpus_for_the_workers_are_refused():
    with pytest.raises(P2PError, match="needs 4 GPUs, but only 3 GPUs are visible"):
        share_out(2, UUIDS, [0], 2)
    with pytest.raises(P2PError, match="needs 2 GPUs, but only 1 GPU is visible"):
        pick(["0"], None, 2)
    with pytest.raises(P2PError, match=r"each stage takes 2\. Give 0 to 1"):
        pick(list("01234"), 2, 2)
