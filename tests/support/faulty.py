"""A logits processor with faults that a request sets off, as one in a plugin or a kernel would be.

A request's extra arguments name the `fault` (SIGKILL to the last worker, another signal to its
node, or "raise") and, if it is
not to come at once, the `position`. With a `fuse` folder, each time uses up one of its files.
"""

import signal
import time
from pathlib import Path

import psutil
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Faulty(LogitsProcessor):
    def __init__(self, config, states):
        self._asked = {}

    def add_request(self, slot, sampling):
        self._asked[slot] = sampling.extra_args or {}
        return "fault" in self._asked[slot]

    def apply(self, logits, context):
        for slot, position in zip(context.expanded_idx_mapping, context.pos, strict=True):
            asked = self._asked.get(int(slot), {})
            if "fault" in asked and position >= asked.get("position", 0) and _burn(asked):
                if asked["fault"] == "raise":
                    raise IndexError("a fault in a plugin")
                worker, number = psutil.Process(), signal.Signals[asked["fault"]]
                (worker if number == signal.SIGKILL else worker.parent().parent()).send_signal(
                    number
                )
                time.sleep(0.5)
        return logits


def _burn(asked):
    if "fuse" not in asked:
        return True
    for file in Path(asked["fuse"]).iterdir():
        file.unlink()
        return True
    return False
