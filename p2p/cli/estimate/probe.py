"""This machine's CPU as a device."""

import os
import subprocess
from dataclasses import replace

import msgspec

from p2p.errors import P2PError
from p2p.node.process import PYTHON
from p2p.planning.devices import Device, measured
from p2p.protocol.pool_messages import Machine


def probe_cpu(threads: int = 1, stages: int = 1) -> Device:
    """What one of `stages` stages would have. A child measures it, as that needs torch."""
    done = subprocess.run(
        [*PYTHON, "p2p.engine.stage.probe"],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""},
    )
    if done.returncode != 0:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise P2PError(f"cannot measure this CPU ({cause}). Give the device as numbers instead.")
    device = measured(msgspec.json.decode(done.stdout.splitlines()[-1], type=Machine))
    return replace(
        device, name="cpu", memory_bytes=device.memory_bytes / stages, offered_bytes=None
    )
