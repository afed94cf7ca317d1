"""This machine's CPU as a device."""

import json
import os
import subprocess
import sys

import psutil

from p2p.errors import P2PError
from p2p.planning.devices import AVX2_ATTENTION_SHARE, CPU_ATTENTION_SHARE, CPU_OVERHEADS, Device


def probe_cpu(threads: int = 1, stages: int = 1) -> Device:
    """What one of `stages` stages would have. A child measures it, as that needs torch."""
    done = subprocess.run(
        [sys.executable, "-m", "p2p.cli.estimate.products"],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
    )
    if done.returncode != 0:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise P2PError(f"cannot measure this CPU ({cause}). Give the device as numbers instead.")
    rates = json.loads(done.stdout.splitlines()[-1])
    memory_bytes = psutil.virtual_memory().available / stages
    return cpu(memory_bytes, rates["bytes_per_s"], rates["flops"], rates["is_avx2"])


def cpu(memory_bytes: float, bytes_per_s: float, flops: float, is_avx2: bool = False) -> Device:
    attention = flops * (AVX2_ATTENTION_SHARE if is_avx2 else CPU_ATTENTION_SHARE)
    return Device(
        "cpu", memory_bytes, bytes_per_s, flops, flops, attention, CPU_OVERHEADS, is_cpu=True
    )
