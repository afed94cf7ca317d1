"""This machine's CPU as a device."""

import json
import os
import subprocess
import sys

import psutil

from p2p.errors import P2PError
from p2p.estimate.devices import CPU_OVERHEADS, Device


def probe_cpu(threads: int = 1, stages: int = 1) -> Device:
    """What one of `stages` stages would have. A child measures it, as that needs torch."""
    done = subprocess.run(
        [sys.executable, "-m", "p2p.bench.products"],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
    )
    if done.returncode != 0:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise P2PError(f"cannot measure this CPU ({cause}). Give the device as numbers instead.")
    rates = json.loads(done.stdout.splitlines()[-1])
    return cpu(psutil.virtual_memory().available / stages, rates["bytes_per_s"], rates["flops"])


def cpu(memory_bytes: float, bytes_per_s: float, flops: float) -> Device:
    # Attention works in float32, on short rows.
    return Device(
        "cpu", memory_bytes, bytes_per_s, flops, flops, flops / 4, CPU_OVERHEADS, is_cpu=True
    )
