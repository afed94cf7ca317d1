"""A vLLM platform plugin that runs the official wheel on a machine with no GPU.

vLLM imports this module in every process, so it imports neither torch nor vLLM.
"""

import functools
import os
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from p2p.machine.nvml import count_nvidia_gpus, map_mig_to_parents

__all__ = ["is_needed", "platform_plugin", "prepare_environment"]

# vLLM's builds for other devices carry one of these in their version, or bring such a package.
_OTHER_BUILDS = ("cpu", "rocm", "xpu", "tpu")
_OTHER_RUNTIMES = ("libtpu", "amdsmi")
_JETSON_MARKS = ("/etc/nv_tegra_release", "/sys/class/tegra-firmware")


def is_needed() -> bool:
    """Whether vLLM will run on this plugin: it is the CUDA wheel, and it sees no GPU."""
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or _serves_another_device():
        return False
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")
    return hidden or not _has_nvidia_gpu()


def prepare_environment() -> None:
    """Readies the process to import Triton and vLLM. Does nothing where the plugin is inactive."""
    if not is_needed():
        return
    # vLLM keeps Triton on without a driver only when the device list is empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # Idle threads spin for long enough to span two kernels, but not to starve another stage.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def platform_plugin() -> str | None:
    """The entry point: the platform's class, or None to leave the choice to vLLM."""
    if not is_needed():
        map_mig_to_parents()  # here, as nothing else of ours runs in each of vLLM's processes
        return None
    prepare_environment()
    return "p2p.cpu.platform.PortableCpuPlatform"


@functools.cache
def _serves_another_device() -> bool:
    build = version("vllm")
    return any(name in build for name in _OTHER_BUILDS) or any(map(find_spec, _OTHER_RUNTIMES))


def _has_nvidia_gpu() -> bool:
    return count_nvidia_gpus() > 0 or any(Path(mark).exists() for mark in _JETSON_MARKS)
