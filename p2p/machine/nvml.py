"""This machine's GPUs, through NVML as in vLLM. Unlike CUDA, that leaves it safe to fork."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    uuid: str
    model: str
    capability: tuple[int, int]
    mig_uuids: tuple[str, ...]


@contextmanager
def session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


@functools.cache
def count_nvidia_gpus() -> int:
    with suppress(pynvml.NVMLError), session():
        return pynvml.nvmlDeviceGetCount()
    return 0


@functools.cache
def list_gpus() -> tuple[Gpu, ...]:
    """In the order of `nvidia-smi`. Like CUDA, it passes over one that it may not open."""
    gpus = []
    for index in range(count_nvidia_gpus()):
        with suppress(pynvml.NVMLError), session():
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
            capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            gpus.append(Gpu(uuid, model, capability, tuple(_mig_uuids(handle))))
    return tuple(gpus)


def _mig_uuids(handle: Any) -> Iterator[str]:
    with suppress(pynvml.NVMLError):  # most GPUs have no MIG
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):  # an empty slot, or another job's
                instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                yield pynvml.nvmlDeviceGetUUID(instance)


def listed() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES or, if it is unset, every GPU's number."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(number) for number in range(len(list_gpus()))]
    return [name.strip() for name in names.split(",") if name.strip()]


def visible() -> dict[str, tuple[str, Gpu]]:
    """Each listed name's whole UUID and GPU. As in CUDA, the list ends at a name that is none."""
    found = {}
    for name in listed():
        if len(matches := list(_matches(name))) != 1:
            break
        found[name] = matches[0]
    return found


def _matches(name: str) -> Iterator[tuple[str, Gpu]]:
    """For a number or the start of a UUID. A GPU in MIG mode stands for its first instance."""
    start = name.upper()
    for number, gpu in enumerate(list_gpus()):
        if name == str(number) or gpu.uuid.upper().startswith(start):
            yield (gpu.mig_uuids[0] if gpu.mig_uuids else gpu.uuid), gpu
        yield from ((uuid, gpu) for uuid in gpu.mig_uuids if uuid.upper().startswith(start))


def pin_by_uuid() -> None:
    """vLLM asks NVML what a numbered GPU can do and runs on CUDA's, whose 0 is the fastest."""
    if uuids := [uuid for uuid, _ in visible().values()]:
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        # vLLM's optional check of peer access names a file after the list, and six do not fit.
        if len(uuids) < 6 or os.environ.get("VLLM_SKIP_P2P_CHECK", "1") == "1":
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)


def map_mig_to_parents() -> None:
    """vLLM takes a MIG instance's index, which counts within its GPU, for the index of a GPU."""
    theirs: Any = sys.modules.get("vllm.third_party.pynvml")
    if theirs is None or "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        return
    get_index = theirs.nvmlDeviceGetIndex

    def get_gpu_index(handle: Any) -> int:
        if theirs.nvmlDeviceIsMigDeviceHandle(handle):
            handle = theirs.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        return get_index(handle)

    theirs.nvmlDeviceGetIndex = get_gpu_index
