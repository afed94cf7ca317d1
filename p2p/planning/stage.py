"""One stage's memory, and the time that it takes over a step."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from p2p.planning.devices import Device
from p2p.planning.matrices import Matrices
from p2p.planning.model import Layer, Model
from p2p.planning.precision import VALUE_BYTES
from p2p.shards.files import GIB

# A GPU keeps this for its context and CUDA graphs, and room for a step of this many tokens.
_GPU_RESERVE_BYTES = GIB
_LARGEST_STEP = 8192
_CPU_RESERVE_BYTES = GIB
CPU_CACHE_BYTES = 4 * GIB
# Each logit is written, widened to float32, and read again to sample.
_LOGIT_BYTES = 16

Seconds = dict[str, float]  # by what they go to


@dataclass(frozen=True)
class Step:
    """The mean step of some phase of a run, so its counts need not be whole."""

    decodes: float  # requests that bring one token
    context: float  # the mean length of those
    prefill: float  # tokens of prompts
    prompt: int  # the length of a whole prompt

    @property
    def tokens(self) -> float:
        return self.decodes + self.prefill

    @property
    def sampled(self) -> float:
        return self.decodes + self.prefill / self.prompt


@dataclass(frozen=True)
class Stage:
    model: Model
    device: Device
    layers: range

    @cached_property
    def _kinds(self) -> Counter[Layer]:
        return Counter(self.model.layers[self.layers.start : self.layers.stop])

    @property
    def _is_last(self) -> bool:
        return self.layers.stop == len(self.model.layers)

    @cached_property
    def weight_bytes(self) -> float:
        inner = sum(n * part.size for layer, n in self._kinds.items() for part in layer.matrices)
        outside = self.model.outside_layers(self.layers.start == 0, self._is_last)
        return inner + sum(part.size for part in outside)

    @property
    def room(self) -> float:
        """Bytes for weights and KV cache."""
        device, model = self.device, self.model
        if device.is_cpu:
            room = device.memory_bytes - _CPU_RESERVE_BYTES
        else:
            step = (
                _LARGEST_STEP * VALUE_BYTES * (4 * model.width + 3 * model.mlp_width / device.count)
            )
            room = device.count * (device.memory_bytes - _GPU_RESERVE_BYTES - step)
        return room if device.offered_bytes is None else min(room, device.offered_bytes)

    @property
    def kv_room(self) -> float:
        """Bytes left for the KV cache; below zero if the weights do not fit."""
        free = self.room - self.weight_bytes
        takes_all = free <= 0 or not self.device.is_cpu or self.device.offered_bytes is not None
        return free if takes_all else min(CPU_CACHE_BYTES, free / 4)

    def kv_bytes(self, length: float, past_window: float = 0) -> float:
        """The KV cache of one request."""
        return sum(
            count * self._kv_bytes(layer) * min(length, layer.seen(length) + past_window)
            for layer, count in self._kinds.items()
            if layer.owns_kv
        )

    def _kv_bytes(self, layer: Layer) -> float:
        """GPUs that outnumber the KV heads hold copies of them."""
        return layer.kv_bytes * max(1, self.device.count / layer.kv_heads)

    def seconds(self, step: Step) -> Seconds:
        device, overheads = self.device, self.device.overheads
        spent: Seconds = defaultdict(float)
        for layer, count in self._kinds.items():
            for part in layer.matrices:
                self._multiply(spent, part, step.tokens, count)
            self._attend(spent, layer, step, count)
        # Norms, additions and the gate read and write a token's values between the products.
        between = 12 * self.model.width + 6 * self.model.mlp_width / device.count
        moved = len(self.layers) * step.tokens * between * VALUE_BYTES
        spent["memory bandwidth"] += moved / device.bytes_per_s
        if self._is_last:
            self._multiply(spent, self.model.head, step.sampled, 1)
            logits = step.sampled * self.model.vocabulary * _LOGIT_BYTES
            spent["memory bandwidth"] += logits / device.bytes_per_s
        if device.count > 1:
            size = step.tokens * self.model.width * VALUE_BYTES * 2 * (1 - 1 / device.count)
            each = overheads.all_reduce_s + size / device.peer_bytes_per_s
            spent["traffic between its GPUs"] = 2 * len(self.layers) * each
        per_request = overheads.request_s + overheads.schedule_s * (self.layers.start == 0)
        per_request += overheads.sample_s * self._is_last
        fixed = overheads.step_s + overheads.layer_s * len(self.layers)
        fixed += overheads.handover_s * (len(self.layers) < len(self.model.layers))
        spent["overhead"] = fixed + per_request * step.sampled
        return spent

    def _multiply(self, spent: Seconds, part: Matrices, rows: float, times: int) -> None:
        """Only the experts that some token chose are read, and each token chooses at random."""
        device = self.device
        read = part.size * (1 - (1 - part.used) ** rows) * min(1, rows)
        rate = device.flops_8_bit if part.precision.multiplies_in_8_bits else device.flops
        self._overlap(spent, times * read, times * 2 * part.count * part.used * rows / rate)

    def _attend(self, spent: Seconds, layer: Layer, step: Step, times: int) -> None:
        behind = step.decodes * layer.seen(step.context)
        in_prompts = step.prefill * layer.seen(step.prompt / 2)
        pair_s = times * layer.attention_flops / self.device.attention_flops
        self._overlap(spent, times * behind * self._kv_bytes(layer), behind * pair_s)
        self._overlap(spent, 0, in_prompts * pair_s)

    def _overlap(self, spent: Seconds, read_bytes: float, compute_s: float) -> None:
        """The longer hides the shorter, but not quite where they are alike."""
        read_s = read_bytes / self.device.bytes_per_s
        cause = "memory bandwidth" if read_s > compute_s else "compute"
        spent[cause] += math.hypot(read_s, compute_s) / self.device.count
