"""When the plugin steps in, what it refuses, and how its kernels start in other processes."""

import os
import platform
import subprocess
import sys
from unittest import mock

import pytest
from vllm.config import CacheConfig, ParallelConfig, VllmConfig

from p2p import cpu
from p2p.errors import P2PError
from p2p.machine import devices


@pytest.fixture
def machine(monkeypatch):
    """Describes the machine, and gives the test an environment of its own."""

    def describe(gpu=False, build="0.35.0", **variables):
        monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: gpu)
        monkeypatch.setattr(devices, "version", lambda package: build)
        devices._serves_another_device.cache_clear()
        os.environ.update(variables)

    with mock.patch.dict(os.environ, clear=True):
        yield describe
    devices._serves_another_device.cache_clear()


@pytest.mark.parametrize(
    "facts",
    [
        {"gpu": True},
        {"gpu": True, "CUDA_VISIBLE_DEVICES": "1"},
        {"build": "0.35.0+cpu"},
        {"build": "0.35.0+rocm720"},
        {"VLLM_TARGET_DEVICE": "cpu"},
    ],
    ids=str,
)
def test_the_plugin_changes_nothing_where_vllm_has_a_device(machine, facts):
    machine(**facts)
    before = dict(os.environ)

    cpu.prepare_environment()

    assert cpu.platform_plugin() is None
    assert os.environ == before


@pytest.mark.parametrize(
    "facts", [{}, {"CUDA_VISIBLE_DEVICES": "0"}, {"gpu": True, "CUDA_VISIBLE_DEVICES": ""}], ids=str
)
def test_the_plugin_steps_in_where_no_gpu_is_visible(machine, facts):
    machine(**facts)

    assert cpu.platform_plugin().endswith("PortableCpuPlatform")
    assert (os.environ["TRITON_INTERPRET"], os.environ["CUDA_VISIBLE_DEVICES"]) == ("1", "")


def test_deciding_imports_nothing_heavy():
    script = "import sys, p2p.cpu as cpu; cpu.prepare_environment(); print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert "p2p.cpu" in loaded
    assert not {"torch", "vllm", "triton", "numba", "numpy"} & set(loaded)


def test_a_worker_class_is_chosen_only_when_none_is_given():
    given = VllmConfig(parallel_config=ParallelConfig(worker_cls="mine.Worker"))

    assert given.parallel_config.worker_cls == "mine.Worker"
    assert VllmConfig().parallel_config.worker_cls.endswith("PortableCpuWorker")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"block_size": 24}, "multiple of 16"), ({"cache_dtype": "fp8"}, "needs a GPU")],
)
def test_a_cache_that_the_kernels_cannot_use_is_refused(options, message):
    with pytest.raises(P2PError, match=message):
        VllmConfig(cache_config=CacheConfig(**options))


PRODUCT = """
import sys, torch
from p2p.cpu import linear
from p2p.cpu.native.elementwise import rms_norm
from p2p.cpu.native.jit import LIKE

for dtype in (getattr(torch, name) for name in sys.argv[1:]):
    x, weight = torch.full((1, 20), 3, dtype=dtype), torch.ones(20, 20, dtype=dtype)
    x = linear.choose_packing(weight)(weight)(x, None, None)
    rms_norm(LIKE[dtype], x.data_ptr(), x.data_ptr(), 1, 20, weight.data_ptr(), 1.0, 0.0)
    assert x.tolist() == [[2] * 20], x
print(sum(rms_norm.stats.cache_misses.values()))
"""


def test_processes_that_start_together_compile_each_kernel_once_for_a_plain_processor(tmp_path):
    plain = {"x86_64": "x86-64-v2"}.get(platform.machine(), "generic")
    variables = {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_CPU_NAME": plain,
        "NUMBA_CPU_FEATURES": "",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PRODUCT, *types],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
        )
        for types in (["float32", "bfloat16"], ["bfloat16", "float32"])
    ]

    compiled = [process.communicate()[0] for process in processes]

    assert [process.returncode for process in processes] == [0, 0]
    assert sum(map(int, compiled)) == 2
