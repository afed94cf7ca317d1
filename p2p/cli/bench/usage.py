"""What a process has used, as Linux counts it."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

DEVICE = "wan"  # an emulated host's only way out

_MEMORY_FILES = ("status", "smaps_rollup")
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


def peak_bytes(processes: list[psutil.Process]) -> int:
    """The most that was resident since `forget_peak`. What they share counts once."""
    peaks, shared = 0, []
    for process in processes:
        text = "".join(Path(f"/proc/{process.pid}/{n}").read_text() for n in _MEMORY_FILES)
        kib = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
        peaks += kib["VmHWM"] - kib["Rss"] + kib["Pss_Anon"]
        shared.append(kib["Rss"] - kib["Anonymous"])  # libraries and weights' files
    return (peaks + max(shared)) << 10


def kv_and_weight_bytes(pid: int) -> int:
    """What is resident of the mappings that asked for huge pages: `cpu.memory` made them."""
    mappings = _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text(errors="replace"))
    return sum(int(kib) << 10 for kib, flags in mappings if "hg" in flags.split())


def wire_bytes(pid: int) -> int:
    """What the emulated host of the process has sent."""
    return int(Path(f"/proc/{pid}/net/dev").read_text().partition(f"{DEVICE}:")[2].split()[8])
