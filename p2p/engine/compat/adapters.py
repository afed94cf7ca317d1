"""A stage's parts of the LoRA adapters. They come as tensors, and never touch its disk."""

import itertools
import json
from typing import Any

import safetensors.torch
from vllm.lora.request import LoRARequest, _TensorLoRARequest

from p2p.errors import FatalError
from p2p.protocol.messages import ProtocolError


class Adapters:
    def __init__(self) -> None:
        # By name: the whole adapter's digest, and vLLM's handle, unless no layer here is changed.
        self._held: dict[str, tuple[str, LoRARequest | None]] = {}
        self._numbers = itertools.count(1)

    def keep(self, worker: Any, digests: dict[str, str]) -> list[str]:
        """Drops all others, and returns those of these that it lacks."""
        for name, (digest, handle) in list(self._held.items()):
            if digests.get(name) != digest:
                del self._held[name]
                if handle is not None:
                    worker.remove_lora(handle.lora_int_id)
        return [name for name in digests if name not in self._held]

    def add(self, worker: Any, name: str, digest: str, config: str, data: bytes) -> None:
        handle = None
        if tensors := safetensors.torch.load(data):
            handle = _TensorLoRARequest(
                name,
                next(self._numbers),
                name,
                _lora_tensors=tensors,
                _peft_config=json.loads(config),
            )
            try:
                worker.add_lora(handle)
            except (ValueError, TypeError) as error:
                raise FatalError(f"vLLM cannot use the adapter {name}: {error}") from None
        self._held[name] = digest, handle

    def named(self, name: str | None) -> LoRARequest | None:
        if name is not None and name not in self._held:
            raise ProtocolError(f"a request names the adapter {name[:80]!r}, which was never sent.")
        return None if name is None else self._held[name][1]
