"""Shards made by prime-vllm: each is a small whole model, with its layers counted from 0."""

import copy
import re
from typing import Any

from p2p.errors import P2PError
from p2p.shards.config import Config, parse_config

_LABELS = ("shard_idx", "num_shards")
_PER_LAYER = re.compile(
    r"\w*layer_types|layers_block_type|hybrid_override_pattern|no_rope_layers|\w+_per_layer"
)


def position(name: str, config: Config, world_size: int) -> tuple[int, int | None] | None:
    """Which shard of how many this is, if it is surely one of prime-vllm's."""
    index, count = (config.whole.get(key) for key in _LABELS)
    if type(index) is int and type(count) is int and 0 <= index < count:
        return (index, count) if count > 1 else None
    if found := re.search(r"(?:^|/)shard_([0-9]{1,3})$", name):
        return int(found[1]), None
    # A whole model has a layer for each stage, and its config describes no others.
    kinds = config.text.get("layer_types")
    described = len(kinds) if isinstance(kinds, list) else 0
    is_part = config.num_layers < world_size or described >= world_size * config.num_layers
    return named_position(name, world_size) if is_part else None


def named_position(name: str, world_size: int) -> tuple[int, int] | None:
    """Which shard a name such as Qwen3-0.2 would mean. GLM-4.5 is a whole model, though."""
    found = re.search(r"-([0-9]{1,3})\.([0-9]{1,3})$", name)
    if found and int(found[1]) < int(found[2]) == world_size > 1:
        return int(found[1]), world_size
    return None


def whole_config(config: Config, total: int, where: str) -> Config:
    """The config of the model of `total` layers that this shard was cut from."""
    whole: dict[str, Any] = copy.deepcopy(config.whole)
    for key in _LABELS:
        whole.pop(key, None)
    text = parse_config(whole, where).text
    text[config.layers_key] = total
    for key, value in text.items():
        if not _PER_LAYER.fullmatch(key) or not isinstance(value, list | str):
            continue
        if len(value) == total:
            continue
        if len(value) != config.num_layers:
            raise P2PError(
                f'{where}: "{key}" describes {len(value)} layers, but the stages hold {total} '
                "together. Check that WORLD_SIZE is the number of shards."
            )
        if any(entry != value[0] for entry in value):
            raise P2PError(
                f'{where}: "{key}" covers only this shard\'s layers and they differ, so the whole '
                "model's cannot be known. Cut the original model again with shard.py."
            )
        text[key] = value[:1] * total
    return parse_config(whole, where)
