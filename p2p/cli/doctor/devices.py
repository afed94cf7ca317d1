"""What a stage would run on, read through NVML and the kernel and without touching CUDA."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import pynvml

from p2p.cli.doctor.findings import Finding, failed, ok, skipped, warning
from p2p.machine import devices, nvml, toolchain
from p2p.settings import Settings
from p2p.shards.files import size_text

PCI = Path("/sys/bus/pci/devices")
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Device:
    name: str
    total_bytes: int
    free_bytes: int
    is_gpu: bool


# The devices that some ranks of this machine use together, and those ranks.
Placement = tuple[list[Device], list[int]]


def check_devices(
    settings: Settings, ranks: list[int], placed: list[Placement]
) -> Iterator[Finding]:
    """Fills `placed`, unless the devices' memory cannot be read."""
    if devices.runs_on_cpu():
        yield from _check_cpu(ranks, placed)
    elif not (devices.visible_gpus() and nvml.list_gpus()):
        yield skipped("devices", "vLLM is built for a device that NVML does not describe")
    else:
        try:
            with nvml.session():
                yield from _check_gpus(settings, ranks, placed)
        except pynvml.NVMLError as error:
            yield failed("devices", f"NVML failed: {error}", "See what `nvidia-smi` says.")


def check_compilers() -> Iterator[Finding]:
    if found := toolchain.prepare():
        for text in found.warnings:
            cause, _, fix = text.partition(". ")
            yield warning("compilers", cause, fix)
        if not found.warnings:
            yield ok("compilers", f"Triton builds its launcher; {found.description}")


def _check_cpu(ranks: list[int], placed: list[Placement]) -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    total = min([memory.total, *_cgroup_limits()])
    cores = f"{len(os.sched_getaffinity(0))} {platform.machine()} CPU cores"
    device = Device(cores, total, min(memory.available, total), is_gpu=False)
    placed.append(([device], ranks))
    if nvml.count_nvidia_gpus():
        fix = "To use a GPU, unset CUDA_VISIBLE_DEVICES and VLLM_TARGET_DEVICE."
        yield warning("devices", f"{_describe(device)}; the GPUs are hidden", fix)
    elif _has_nvidia_card():
        fix = "Install NVIDIA's driver, or ask for a GPU (docker --gpus, srun --gres=gpu:1)."
        yield warning("devices", f"{_describe(device)}; the NVIDIA card cannot be used", fix)
    else:
        yield ok("devices", f"no GPU; {_describe(device)}")


def _check_gpus(settings: Settings, ranks: list[int], placed: list[Placement]) -> Iterator[Finding]:
    driver, needed = pynvml.nvmlSystemGetCudaDriverVersion() // 1000, _cuda_of_torch()
    if needed and driver < needed:
        yield failed(
            "devices",
            f"the driver supports CUDA {driver}, and torch is built for CUDA {needed}",
            "Upgrade NVIDIA's driver, or install its forward-compatibility package.",
        )
    visible = devices.visible_gpus()
    wanted = settings.engine_options.get("tensor_parallel_size")
    width = wanted if isinstance(wanted, int) and wanted > 0 else 1
    if len(ranks) > 1:
        shares = devices.share_out(len(ranks), visible, [], width)
    else:
        shares = [devices.pick(visible, settings.local_rank, width)]
    users: dict[str, list[int]] = {}
    for rank, share in zip(ranks, shares, strict=True):
        users.setdefault(share.gpu or ",".join(visible[:width]), []).append(rank)
    for names, sharing in users.items():
        gpus = [_read_gpu(name) for name in names.split(",")]
        placed.append((gpus, sharing))
        yield from (ok("devices", _describe(gpu)) for gpu in gpus)


def _read_gpu(name: str) -> Device:
    handle = pynvml.nvmlDeviceGetHandleByUUID(nvml.visible()[name][0])
    label = f"GPU {name}, {pynvml.nvmlDeviceGetName(handle)}"
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        shared = psutil.virtual_memory()  # a GPU with no memory of its own
        return Device(label, shared.total, shared.available, is_gpu=True)
    return Device(label, memory.total, memory.free, is_gpu=True)


def _describe(device: Device) -> str:
    return f"{device.name}, {size_text(device.free_bytes)} free of {size_text(device.total_bytes)}"


def _cuda_of_torch() -> int | None:
    """Read and not imported, since that takes seconds and fails in the cases that matter."""
    spec = find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    found = re.search(r"^cuda\b.*= '(\d+)\.", text, re.MULTILINE)
    return int(found[1]) if found else None


def _has_nvidia_card() -> bool:
    with suppress(OSError):
        return any(
            (card / "vendor").read_text().strip() == _NVIDIA
            and (card / "class").read_text().startswith(_DISPLAY_CLASS)
            for card in PCI.iterdir()
        )
    return False


def _cgroup_limits() -> Iterator[int]:
    """A job or container may have far less than its machine. Any enclosing group can limit it."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):
                    yield int((CGROUPS / controllers / each / file).read_text())
