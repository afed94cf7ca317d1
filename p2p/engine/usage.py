"""What a stage runs on, and how much memory it has used."""

import os
import re
from pathlib import Path

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from p2p.protocol.wire import MAX_NAME_CHARS


def peak_memory() -> tuple[int, int]:
    """Of this process, and of its GPU. getrusage would count what its parent had used too."""
    resident = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    on_gpu = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    return 1024 * int(resident[1]) if resident else 0, on_gpu


def device_name(config: VllmConfig) -> str:
    if current_platform.is_cpu():
        cores = len(os.sched_getaffinity(0))
        return f"CPU, {cores} core{'s' * (cores > 1)}"
    count = config.parallel_config.tensor_parallel_size
    try:
        name: str = current_platform.get_device_name()
    except Exception:  # only ever shown, and some drivers do not say
        name = current_platform.device_name
    return (f"{count} x {name}" if count > 1 else name)[:MAX_NAME_CHARS]
