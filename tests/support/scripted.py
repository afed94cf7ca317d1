"""A logits processor that makes the model say the tokens in a request's extra argument `script`."""

from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Scripted(LogitsProcessor):
    def __init__(self, config, states):
        self._left = {}

    def add_request(self, slot, sampling):
        self._left[slot] = list((sampling.extra_args or {}).get("script", ()))
        return bool(self._left[slot])

    def apply(self, logits, context):
        for row, slot in enumerate(context.expanded_idx_mapping):
            if left := self._left.get(int(slot)):
                logits[row, left.pop(0)] = 1e4
        return logits
