"""A logits processor with faults that a request sets off, as one in a plugin or a kernel would be.

A request's extra arguments name the `fault` (a signal to the last stage, or "raise") and, if it is
not to come at once, the `position`. With a `fuse` folder, each time uses up one of its files.
"""

import os
import signal
from pathlib import Path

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
                os.kill(os.getpid(), signal.Signals[asked["fault"]])
        return logits


def _burn(asked):
    if "fuse" not in asked:
        return True
    for file in Path(asked["fuse"]).iterdir():
        file.unlink()
        return True
    return False
