"""Which GPUs or cores a stage uses. Decided before torch is imported, and without touching CUDA."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from p2p.errors import P2PError
from p2p.machine import nvml

# vLLM's builds for other devices carry one of these in their version, or bring such a package.
_OTHER_BUILDS = ("cpu", "rocm", "xpu", "tpu")
_OTHER_RUNTIMES = ("libtpu", "amdsmi")
_JETSON_MARKS = ("/etc/nv_tegra_release", "/sys/class/tegra-firmware")


@dataclass(frozen=True)
class Share:
    """A stage's part of this machine."""

    gpu: str | None = None
    stages_on_gpu: int = 1
    cores: tuple[int, ...] = ()

    def take(self) -> None:
        """Confine this process to it. Threads that already run keep their cores."""
        if self.gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpu
        if self.cores:
            os.sched_setaffinity(0, self.cores)


def runs_on_cpu() -> bool:
    """Whether vLLM will run on our CPU plugin: it is the CUDA wheel, and it sees no GPU."""
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or _serves_another_device():
        return False
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")
    return hidden or not _has_nvidia_gpu()


@functools.cache
def _serves_another_device() -> bool:
    build = version("vllm")
    return any(name in build for name in _OTHER_BUILDS) or any(map(find_spec, _OTHER_RUNTIMES))


def _has_nvidia_gpu() -> bool:
    return nvml.count_nvidia_gpus() > 0 or any(Path(mark).exists() for mark in _JETSON_MARKS)


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them: by UUID, or by their number in `nvidia-smi`."""
    if runs_on_cpu():
        return []
    listed, gpus = nvml.listed(), nvml.list_gpus()
    if not (listed and gpus):  # hidden, or a device that NVML does not describe
        return listed
    if not (names := list(nvml.visible())):
        raise P2PError(
            f"there is no GPU {listed[0][:80]}. Set CUDA_VISIBLE_DEVICES to numbers or UUIDs from "
            "`nvidia-smi -L`."
        )
    if (
        os.environ.get("CUDA_DEVICE_ORDER") == "FASTEST_FIRST"
        and len({gpu.model for gpu in gpus}) > 1
        and any(map(str.isdecimal, names))
    ):
        raise P2PError(
            "CUDA_DEVICE_ORDER is FASTEST_FIRST, but vLLM numbers unlike GPUs as `nvidia-smi -L` "
            "does. Unset it, or put UUIDs in CUDA_VISIBLE_DEVICES."
        )
    return names


def pick(gpus: Sequence[str], local_rank: int | None, wanted: int = 1) -> Share:
    """The GPUs that LOCAL_RANK points at, among those given. It counts in runs of `wanted`."""
    if 0 < len(gpus) < wanted:
        raise P2PError(
            f"--tensor-parallel-size {wanted} needs {wanted} GPUs, but {_visible(gpus)}. "
            "Give this stage more GPUs, or a smaller size."
        )
    # A launcher that gives each task its own GPUs has already chosen.
    if local_rank is None or len(gpus) <= wanted:
        return Share()
    if (local_rank + 1) * wanted > len(gpus):
        each = f", and each stage takes {wanted}" if wanted > 1 else ""
        raise P2PError(
            f"LOCAL_RANK is {local_rank}, but {_visible(gpus)}{each}. "
            f"Give 0 to {len(gpus) // wanted - 1}."
        )
    return Share(",".join(gpus[local_rank * wanted :][:wanted]))


def _visible(gpus: Sequence[str]) -> str:
    counted = "1 GPU is" if len(gpus) == 1 else f"{len(gpus)} GPUs are"
    return f"only {counted} visible ({','.join(gpus)})"


def share_out(
    stages: int, gpus: Sequence[str], cores: Sequence[int], wanted: int = 1
) -> list[Share]:
    """`wanted` GPUs for each stage; with none, an equal run of cores.

    Only stages of one GPU share it if there are too few.
    """
    if gpus and wanted > 1:
        if len(gpus) < stages * wanted:
            raise P2PError(
                f"--stages {stages} with --tensor-parallel-size {wanted} needs {stages * wanted} "
                f"GPUs, but {_visible(gpus)}. Lower one of them."
            )
        return [pick(gpus, stage, wanted) for stage in range(stages)]
    if gpus:
        chosen = [gpus[stage * min(len(gpus), stages) // stages] for stage in range(stages)]
        return [Share(gpu, chosen.count(gpu)) for gpu in chosen]
    if len(cores) < stages:
        return [Share(cores=(cores[stage % len(cores)],)) for stage in range(stages)]
    edges = [stage * len(cores) // stages for stage in range(stages + 1)]
    return [Share(cores=tuple(cores[edges[s] : edges[s + 1]])) for s in range(stages)]
