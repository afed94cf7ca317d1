"""Counts GPUs through NVML, as vLLM does. Unlike CUDA, that leaves the process safe to fork."""

import ctypes
import functools


@functools.cache
def count_nvidia_gpus() -> int:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    if nvml.nvmlInit_v2() != 0:
        return 0
    count = ctypes.c_uint(0)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return count.value
