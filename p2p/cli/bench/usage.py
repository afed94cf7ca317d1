"""What a process has used, as Linux counts it."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

DEVICE = "wan"  # an emulated host's only way out

_MAPPING = re.compile(r"^Rss: +(\d+) kB$.*?^VmFlags:([^\n]*)", re.MULTILINE | re.DOTALL)


def family(pid: int) -> list[psutil.Process]:
    """The process and all that it started."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def cpu_s(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def forget_peak(pid: int) -> None:
    with suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_bytes(pid: int) -> int:
    """The most memory that was resident since `forget_peak`."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def kv_and_weight_bytes(pid: int) -> int:
    """What is resident of the mappings that asked for huge pages: `engine.cpu.memory` made them."""
    mappings = _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text(errors="replace"))
    return sum(int(kib) << 10 for kib, flags in mappings if "hg" in flags.split())


def wire_bytes(pid: int) -> int:
    """What the emulated host of the process has sent."""
    return int(Path(f"/proc/{pid}/net/dev").read_text().partition(f"{DEVICE}:")[2].split()[8])
