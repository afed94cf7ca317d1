"""A vLLM platform plugin that runs the official wheel on a machine with no GPU.

vLLM imports this module in every process, so it imports neither torch nor vLLM.
"""

import os

from p2p.machine.devices import runs_on_cpu
from p2p.machine.nvml import map_mig_to_parents

# A pool's scheduler may be on a machine with no GPU, for a model that its members run on theirs.
holds_layers = True


def prepare_environment() -> None:
    """Readies the process to import Triton and vLLM. Does nothing where the plugin is inactive."""
    if not runs_on_cpu():
        return
    # vLLM keeps Triton on without a driver only when the device list is empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # Idle threads spin for long enough to span two kernels, but not to starve another stage.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def platform_plugin() -> str | None:
    """The entry point: the platform's class, or None to leave the choice to vLLM."""
    if not runs_on_cpu():
        map_mig_to_parents()  # here, as nothing else of ours runs in each of vLLM's processes
        return None
    prepare_environment()
    return "p2p.cpu.platform.PortableCpuPlatform"
