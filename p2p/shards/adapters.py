"""LoRA adapters as PEFT saves them, and the part of one that a stage needs."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from p2p.errors import P2PError
from p2p.shards.files import MIB, disk_errors, parse_object
from p2p.shards.headers import Tensor, encode_header, read_header
from p2p.shards.naming import open_store
from p2p.shards.store import Cache, Store

MAX_BYTES = 1000 * MIB  # a stage's part is one frame

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has room for
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_LAYER = re.compile(r"\.([0-9]{1,6})\.")


@dataclass(frozen=True)
class Adapter:
    name: str
    store: Store
    config: str  # as JSON
    tensors: list[Tensor]
    rank: int
    digest: str

    def part(self, layers: range, num_layers: int) -> bytes:
        """As a safetensors file. The embeddings go with the first layer, the rest with the last."""

        def layer_of(tensor: Tensor) -> int:
            found = _LAYER.search(tensor.name)
            return int(found[1]) if found else 0 if "embed" in tensor.name else num_layers - 1

        own = [tensor for tensor in self.tensors if layer_of(tensor) in layers]
        data = (chunk for t in own for chunk in self.store.stream(t.file, t.start, t.size))
        return b"".join([encode_header(own, {}), *data])

    def check_fit(self, num_layers: int, width: int) -> None:
        """vLLM would pad a smaller model's adapter with zeros, and ignore layers that it lacks."""
        sizes: dict[str, set[int]] = {}
        for tensor in self.tensors:
            sizes.setdefault(_module(tensor), set()).update(tensor.shape)
        for module, own in sizes.items():
            layer = _LAYER.search(module)
            is_inner = module.endswith(("_b_proj", "experts", "base_layer"))
            if (layer and int(layer[1]) >= num_layers) or not (width in own or is_inner):
                raise P2PError(
                    f"the adapter {self.name} is for another model: its {module} does not fit "
                    f"one of {num_layers} layers and a width of {width}."
                )


def _module(tensor: Tensor) -> str:
    return _FACTOR.sub(r"\1", tensor.name)


@cache
def read_adapters(named: tuple[str, ...], cache_dir: Path | None) -> list[Adapter]:
    """Each is given as NAME=PATH, where the path may be a Hub name."""
    adapters = []
    for name, _, path in (each.partition("=") for each in named):
        try:
            with disk_errors():
                adapters.append(
                    _read(name, open_store(path, None, Cache.at(cache_dir), config=_CONFIG))
                )
        except P2PError as error:
            raise P2PError(f"the adapter {name}: {error}") from None
    return adapters


def _read(name: str, store: Store) -> Adapter:
    for file in (_CONFIG, _WEIGHTS):
        if file not in store.sizes:
            raise P2PError(f"{store.name} has no {file}. Save it with PEFT's save_pretrained().")
    stated = parse_object(store.read_whole(_CONFIG, MIB), store.where(_CONFIG))
    config, others = json.dumps(stated), stated.get("rank_pattern")
    ranks: list[Any] = [stated.get("r"), *(others.values() if isinstance(others, dict) else ())]
    if not all(type(rank) is int and 0 < rank <= _RANKS[-1] for rank in ranks):
        raise P2PError(f'{store.where(_CONFIG)} must give a rank "r" from 1 to {_RANKS[-1]}.')
    store.check_size(_WEIGHTS, MAX_BYTES)
    store.fetch([_WEIGHTS])
    # PEFT may save a copy of the model's own embeddings too.
    tensors = [t for t in read_header(store, _WEIGHTS).tensors if "base_layer.weight" not in t.name]
    for tensor in tensors:
        if not _FACTOR.fullmatch(tensor.name) or len(tensor.shape) != 2:
            raise P2PError(
                f"{tensor.name[:200]} is no LoRA matrix, and vLLM applies nothing else. "
                "Merge the adapter into the model."
            )
    if not tensors:
        raise P2PError(f"{store.where(_WEIGHTS)} holds no LoRA matrices.")
    digest = hashlib.sha256(config.encode())
    for chunk in store.stream(_WEIGHTS, 0, store.sizes[_WEIGHTS]):
        digest.update(chunk)
    return Adapter(name, store, config, tensors, max(ranks), digest.hexdigest())


def engine_options(adapters: Sequence[Adapter], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, with room for all the adapters at once, in just the modules that they change."""
    if not adapters:
        return given
    modules = {_module(tensor) for adapter in adapters for tensor in adapter.tensors}
    kinds = {"experts" if ".experts" in each else each.rpartition(".")[2] for each in modules}
    fitting = {
        "max_lora_rank": min(n for n in _RANKS if n >= max(each.rank for each in adapters)),
        "lora_target_modules": sorted(kinds),
    }
    # The scheduler keeps to `max_loras` only while each request is in every step.
    at_once = max(len(adapters), given.get("max_loras") or 0)
    return fitting | given | {"enable_lora": True, "max_loras": at_once}
