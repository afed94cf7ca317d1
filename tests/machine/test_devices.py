import json
import os
import subprocess
import sys

import pytest

from p2p.errors import P2PError
from p2p.machine import devices, nvml
from p2p.machine.devices import Share, pick, share_out
from tests.support.gpus import driver, gpus, uuid  # noqa: F401

UUIDS = ["GPU-5c1f0c5e-aaaa", "GPU-09b7d3e2-bbbb", "MIG-77e0a1c4-cccc"]


@pytest.mark.parametrize(
    ("kinds", "listed", "local_rank", "taken"),
    [
        ("sll", None, 2, [uuid(2)]),
        ("sl", None, None, [uuid(0), uuid(1)]),
        ("slll", "3, 1", 1, [uuid(1)]),
        ("slll", "3,2", None, [uuid(3), uuid(2)]),
        ("sl", "1", 3, [uuid(1)]),  # one device for each task
        ("sl", f"{uuid(1)},{uuid(0)}", 1, [uuid(0)]),
        ("sl", uuid(1)[:8], None, [uuid(1)]),
        ("sl", "1,2,0", None, [uuid(1)]),
        ("xxl", "0", None, [uuid(2)]),  # a job that SLURM confines to one GPU
        ("lm", f"{uuid(1, 0)},{uuid(1, 2)}", 1, [uuid(1, 2)]),
        ("m", None, None, [uuid(0, 0)]),
    ],
)
def test_vllm_is_given_the_chosen_gpus_by_uuid(gpus, kinds, listed, local_rank, taken):  # noqa: F811
    gpus(kinds, **({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}))
    pick(devices.visible_gpus(), local_rank).take()
    nvml.pin_by_uuid()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ",".join(taken)


def test_a_list_too_long_for_a_file_name_keeps_its_numbers_in_bus_order(gpus):  # noqa: F811
    gpus("slllll", CUDA_VISIBLE_DEVICES="0,1,2,3,4,5", VLLM_SKIP_P2P_CHECK=0)
    nvml.pin_by_uuid()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3,4,5"
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize("listed", ["2", "GPU-", "GPU-ff", "first"])
def test_a_name_that_is_no_gpu_is_refused(gpus, listed):  # noqa: F811
    gpus("sl", CUDA_VISIBLE_DEVICES=listed)
    with pytest.raises(P2PError, match=f"there is no GPU {listed}. Set CUDA_VISIBLE_DEVICES"):
        devices.visible_gpus()


def test_another_order_is_refused_only_where_it_names_other_gpus(gpus):  # noqa: F811
    for kinds, listed in (("ll", "1"), ("sl", uuid(1))):
        gpus(kinds, CUDA_VISIBLE_DEVICES=listed, CUDA_DEVICE_ORDER="FASTEST_FIRST")
        assert devices.visible_gpus() == [listed]
    gpus("sl", CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="FASTEST_FIRST")
    with pytest.raises(P2PError, match="CUDA_DEVICE_ORDER is FASTEST_FIRST"):
        devices.visible_gpus()


ASK_VLLM = """
import json, os, sys, types
from p2p.engine import environment

environment.prepare(0, (1,), None)
sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("needs a real driver")
from vllm.platforms import current_platform as cuda

count = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
seen = [(cuda.get_device_name(i), *cuda.get_device_capability(i)) for i in range(count)]
ordinals = [cuda.logical_device_id_to_visible_device_id(i) for i in range(count)]
print(json.dumps([os.environ["CUDA_VISIBLE_DEVICES"], seen, ordinals]))
"""


@pytest.mark.slow
def test_vllms_own_platform_describes_the_gpus_that_cuda_is_given(gpus):  # noqa: F811
    gpus("sm", CUDA_VISIBLE_DEVICES=f"{uuid(1, 2)[:9]},0")
    done = subprocess.run([sys.executable, "-c", ASK_VLLM], capture_output=True, text=True)
    assert done.returncode == 0 and "CUDA_DEVICE_ORDER" not in done.stderr, done.stderr
    assert json.loads(done.stdout) == [
        f"{uuid(1, 2)},{uuid(0)}",
        [["Card m", 8, 0], ["Card s", 7, 5]],
        [0, 1],
    ]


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
    five = list("01234")
    assert share_out(2, five, [0], 2) == [Share("0,1"), Share("2,3")]
    assert [pick(five, local_rank, 2).gpu for local_rank in (0, 1)] == ["0,1", "2,3"]
    assert pick(five[:2], 1, 2) == Share()
    assert [s.cores for s in share_out(2, [], [0, 1], 2)] == [(0,), (1,)]


def test_too_few_gpus_for_the_workers_are_refused():
    with pytest.raises(P2PError, match="needs 4 GPUs, but only 3 GPUs are visible"):
        share_out(2, UUIDS, [0], 2)
    with pytest.raises(P2PError, match="needs 2 GPUs, but only 1 GPU is visible"):
        pick(["0"], None, 2)
    with pytest.raises(P2PError, match=r"each stage takes 2\. Give 0 to 1"):
        pick(list("01234"), 2, 2)
