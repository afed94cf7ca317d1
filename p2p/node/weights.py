"""How much a stage will load and download, from configs and headers alone."""

from dataclasses import dataclass
from typing import Any

from p2p.errors import P2PError
from p2p.settings import Settings
from p2p.shards import renumbered
from p2p.shards.checkpoint import Checkpoint, read_checkpoint
from p2p.shards.config import Config, read_config
from p2p.shards.files import disk_errors
from p2p.shards.layout import Layout
from p2p.shards.manifest import MANIFEST, WEIGHT_FILE, Manifest, find_manifest, read_record
from p2p.shards.naming import open_store
from p2p.shards.plan import Split, check_split, default_split, kv_bytes_per_token, layers_of
from p2p.shards.store import Cache, Store, open_folder
from p2p.shards.verify import check_listing


@dataclass(frozen=True)
class Weights:
    description: str
    loaded_bytes: int  # in the dtype that it will run in
    missing_bytes: int  # still to be downloaded
    kv_bytes_per_token: int | None
    context: int | None
    is_quantized: bool


@disk_errors()
def weigh(settings: Settings, rank: int, stages: int) -> Weights:
    cache = Cache.at(settings.download_dir)
    store = open_store(settings.model, settings.revision, cache, part=f"shard_{rank}")
    if manifest := find_manifest(store):
        return _shard(settings, store, manifest, rank, stages)

    checkpoint = read_checkpoint(store, to_cut=stages > 1)
    config, layout = checkpoint.config, checkpoint.layout
    if place := renumbered.position(store.public_name, config, stages):
        _check_place(store, place[0], place[1] or stages, rank, stages)
        layers, name = range(config.num_layers), f"prime-vllm's shard {rank}"
        tensors = layout.outside_layers(rank == 0, rank == stages - 1)
        tensors += [tensor for layer in layout.layers for tensor in layer]
    else:
        split = settings.layers or default_split(layout, config, checkpoint.dtype, stages)
        if len(split) != stages:
            raise P2PError(f"--layers has {len(split)} counts. Give one for each of {stages}.")
        check_split(split, config)
        layers = layers_of(split, rank)
        name, tensors = _name(layers, config), layout.of_stage(layers)

    stored = sum(tensor.size for tensor in tensors)
    missing = _missing(store, {tensor.file for tensor in tensors})
    if missing and stages > 1 and not place:
        missing = 0 if _was_cut(checkpoint, split, rank, cache) else stored
    sizes = _sizes(settings, config, layout, layers, checkpoint.dtype, stored)
    return Weights(f"{store.name}, {name}", missing_bytes=missing, **sizes)


def _shard(settings: Settings, store: Store, manifest: Manifest, rank: int, stages: int) -> Weights:
    check_listing(store, manifest)
    _check_place(store, manifest.index, len(manifest.split), rank, stages)
    config = read_config(store)
    check_split(manifest.split, config)
    layers = layers_of(manifest.split, rank)
    files = set(filter(WEIGHT_FILE.fullmatch, manifest.files))
    stored = sum(manifest.files[file].size for file in files)
    unread = Layout("", [[] for _ in range(config.num_layers)], [], [], [])
    sizes = _sizes(settings, config, unread, layers, config.dtype or manifest.dtype, stored)
    description = f"{store.name}, {_name(layers, config)}"
    return Weights(description, missing_bytes=_missing(store, files), **sizes)


def _sizes(
    settings: Settings, config: Config, layout: Layout, layers: range, dtype: str, stored: int
) -> dict[str, Any]:
    # vLLM's `auto` runs a float32 checkpoint in 16 bits.
    wide = settings.engine_options.get("dtype") in ("float32", "float")
    quantized = bool(config.whole.get("quantization_config"))
    scale = 1 if quantized else (2 if wide else 1) / (2 if dtype == "float32" else 1)
    context = settings.engine_options.get("max_model_len")
    if not isinstance(context, int):
        context = config.number("max_position_embeddings", "n_positions", "seq_length")
    return {
        "loaded_bytes": int(stored * scale),
        "kv_bytes_per_token": kv_bytes_per_token(layout, config, "float32" if wide else "", layers),
        "context": context if context and context > 0 else None,
        "is_quantized": quantized,
    }


def _name(layers: range, config: Config) -> str:
    return f"layers {layers[0]} to {layers[-1]} of {config.num_layers}"


def _missing(store: Store, files: set[str]) -> int:
    return sum(store.sizes[file] for file in files if not store.is_here(file))


def _check_place(store: Store, index: int, count: int, rank: int, stages: int) -> None:
    if (index, count) != (rank, stages):
        raise P2PError(
            f"{store.name} is shard {index} of {count}, but this is rank {rank} of {stages}. "
            "Give this rank its own shard, or correct RANK and WORLD_SIZE."
        )


def _was_cut(checkpoint: Checkpoint, split: Split, rank: int, cache: Cache) -> bool:
    """Whether an earlier run left this stage's layers in the cache."""
    for path in cache.own.glob(f"stages-v1/*/{checkpoint.store.revision}-*/shard_{rank}"):
        if (path / MANIFEST).is_file():
            manifest = read_record(open_folder(path), MANIFEST, Manifest)
            if manifest.split == split and manifest.source == checkpoint.store.public_name:
                return True
    return False
