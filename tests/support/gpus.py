"""A machine with NVIDIA's driver, whose two libraries are stand-ins built here (see driver.c)."""

import ctypes
import os
import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import pynvml
import pytest

from p2p.machine import nvml


def uuid(index, mig=None):
    handle = 16 * (index + 1) + (0 if mig is None else mig + 1)
    return f"{'GPU' if mig is None else 'MIG'}-{handle:02x}abcdef-0000-0000-0000-000000000000"


def _build(source, library):
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The libraries' folder. Each function of libcuda answers that there is no device."""
    folder = tmp_path_factory.mktemp("driver")
    _build(Path(__file__).with_name("driver.c").read_text(), folder / "libnvidia-ml.so.1")
    header = distribution("triton").locate_file("triton/backends/nvidia/include/cuda.h")
    names = set(re.findall(r"\bcu[A-Z]\w+", Path(header).read_text()))
    _build("".join(f"int {name}() {{ return 100; }}" for name in names), folder / "libcuda.so.1")
    return folder


@pytest.fixture
def gpus(driver, monkeypatch):
    """Call it with a letter for each GPU, and any variables. Children see the same machine."""
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(driver / "libnvidia-ml.so.1"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def forget():
        nvml.count_nvidia_gpus.cache_clear()
        nvml.list_gpus.cache_clear()

    def install(kinds, **variables):
        for name in [name for name in os.environ if name.startswith(("CUDA_", "TRITON_"))]:
            del os.environ[name]
        caches = {"TRITON_CACHE_DIR": driver / "triton", "VLLM_CACHE_ROOT": driver / "vllm"}
        paths = {"LD_LIBRARY_PATH": driver, "TRITON_LIBCUDA_PATH": driver}
        chosen = {"FAKE_GPUS": kinds} | caches | paths | variables
        os.environ.update({name: str(value) for name, value in chosen.items()})
        forget()

    with mock.patch.dict(os.environ):
        yield install
    forget()
