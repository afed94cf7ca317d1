"""`p2p ...` on an emulated host, with the faults that a test cannot cause from outside.

HOST_NAMESPACE is the host, and CLOCK_OFFSET_S sets its clocks off. Once the file FREEZE exists,
the next step never ends; if that file says `hard`, it keeps Python's lock too.
"""

import ctypes
import os
import time
from pathlib import Path

from p2p.cli.bench.network import enter
from p2p.cli.main import program
from p2p.engine import environment


def shift_clocks(offset_s):
    for name in ("time", "perf_counter", "monotonic"):
        setattr(time, name, lambda real=getattr(time, name): real() + offset_s)  # noqa: B008


def freeze_on(flag):
    environment.prepare(0, (), None)
    from p2p.engine.stage.worker import StageWorker

    start = StageWorker.start

    def start_or_freeze(*step):
        if flag.exists():
            how = flag.read_text()
            flag.unlink()
            (ctypes.PyDLL if how == "hard" else ctypes.CDLL)(None).sleep(3600)
        return start(*step)

    StageWorker.start = start_or_freeze


if __name__ == "__main__":
    shift_clocks(float(os.environ["CLOCK_OFFSET_S"]))
    freeze_on(Path(os.environ["FREEZE"]))
    with enter(os.environ["HOST_NAMESPACE"]):
        program()
