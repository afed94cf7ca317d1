"""Finds a stage's weights, whatever kind of thing `--model` names."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from p2p.errors import P2PError
from p2p.files import replace
from p2p.shards import pooling, renumbered
from p2p.shards.checkpoint import Checkpoint, read_checkpoint
from p2p.shards.config import Config, read_config
from p2p.shards.files import disk_errors
from p2p.shards.headers import Tensor, encode_header
from p2p.shards.layout import has_draft_head
from p2p.shards.manifest import MANIFEST, Manifest, find_manifest, read_record
from p2p.shards.naming import open_store
from p2p.shards.plan import Split, check_split, default_split, layers_of, split_text
from p2p.shards.store import Cache, Store, open_folder
from p2p.shards.verify import check_listing, verify
from p2p.shards.weight_files import misleads_vllm
from p2p.shards.write import check_space, write_shard


@dataclass(frozen=True)
class StageWeights:
    folder: Path  # the whole model's config, tokenizer and remote code: vLLM's `model`
    tensors: dict[str, tuple[Path, str]]  # name in the whole model -> file, and name in that file


@dataclass(frozen=True, kw_only=True)
class StageSource:
    """What a stage can say about its model before any weights are downloaded."""

    kind: Literal["shard", "whole", "renumbered"]
    index: int | None = None  # which shard of how many it says it is
    count: int | None = None
    num_layers: int  # of the whole model; of a renumbered shard, its own
    split: Split | None  # of a whole model, the default one
    config: dict[str, Any] = field(repr=False)
    checkpoint_dtype: str
    revision: str | None = None  # the commit of the model that was cut, not of a shard's repo
    fingerprint: str  # the same for a model, its copies and its shards
    layers_fingerprint: str | None = None  # of a renumbered shard's own layers
    has_draft_head: bool = False
    is_embedder: bool = False  # by its files. vLLM knows others by their architecture
    # The same files as a prime-vllm shard, where only the name says so. The stages then compare.
    as_shard: "StageSource | None" = None
    _digest: Callable[[], str | None] = field(repr=False, compare=False)
    _prepare: Callable[[Split, bool], StageWeights] = field(repr=False, compare=False)
    # Gives a folder with the model's small files. None if there are no weights to download.
    preview: Callable[[], Path] | None = field(default=None, repr=False, compare=False)

    def digest(self) -> str | None:
        """A closer fingerprint, if one can be had. It reads a little of every tensor."""
        with disk_errors():
            return self._digest()

    def prepare(self, split: Split, with_draft_head: bool = True) -> StageWeights:
        """Download what is missing of this stage's weights, and check them."""
        if self.as_shard and sum(split) > self.num_layers:
            return self.as_shard.prepare(split)
        with disk_errors():
            return self._prepare(tuple(split), with_draft_head)


@disk_errors()
def locate(
    model: str,
    rank: int,
    world_size: int,
    *,
    revision: str | None = None,
    cache_dir: Path | None = None,
) -> StageSource:
    """Read `model`'s config and headers. A shard of another rank is described, not refused."""
    cache = Cache.at(cache_dir)
    store = open_store(model, revision, cache, part=f"shard_{rank}")
    if manifest := find_manifest(store):
        return _shard(store, manifest, cache)

    checkpoint = read_checkpoint(store, to_cut=world_size > 1)
    config, layout = checkpoint.config, checkpoint.layout
    described = partial(
        StageSource,
        num_layers=config.num_layers,
        config=config.whole,
        checkpoint_dtype=checkpoint.dtype,
    )

    def as_renumbered(index: int, count: int | None) -> StageSource:
        return described(
            kind="renumbered",
            index=index,
            count=count,
            split=None,
            fingerprint=checkpoint.fingerprint_of(layout.first or layout.everywhere),
            layers_fingerprint=checkpoint.fingerprint_of([t for ts in layout.layers for t in ts]),
            # Each holds the embeddings, the final norm and the head.
            _digest=partial(checkpoint.digest_of, layout.outside_layers(True, True)),
            _prepare=partial(_prepare_renumbered, checkpoint, rank, cache),
        )

    if place := renumbered.position(store.public_name, config, world_size):
        return as_renumbered(*place)
    named = renumbered.named_position(store.public_name, world_size)
    preview = partial(derive_folder, checkpoint, config, checkpoint.tensors, cache)
    return described(
        kind="whole",
        split=default_split(layout, config, checkpoint.dtype, world_size),
        revision=store.revision,
        fingerprint=checkpoint.fingerprint,
        has_draft_head=has_draft_head((t.name for t in layout.last), config.num_layers),
        is_embedder=pooling.is_embedder(store),
        as_shard=as_renumbered(*named) if named else None,
        _digest=lambda: checkpoint.digest,
        _prepare=partial(_prepare_whole, checkpoint, rank, cache),
        # What may yet prove to be a shard has no config that vLLM could judge.
        preview=None if named or all(map(store.is_here, checkpoint.metadata)) else preview,
    )


def _shard(store: Store, manifest: Manifest, cache: Cache) -> StageSource:
    check_listing(store, manifest)
    config = read_config(store)
    if config.num_layers != sum(manifest.split):
        raise P2PError(
            f"{store.where('config.json')} gives {config.num_layers} layers, but the shard was cut "
            f"from a model with {sum(manifest.split)}. Put the original config.json back."
        )
    files = [name for name in manifest.files if name in store.sizes]
    return StageSource(
        kind="shard",
        index=manifest.index,
        count=len(manifest.split),
        num_layers=config.num_layers,
        split=manifest.split,
        config=config.whole,
        checkpoint_dtype=config.dtype or manifest.dtype,
        revision=manifest.revision,
        fingerprint=manifest.fingerprint,
        has_draft_head=has_draft_head(manifest.tensors, config.num_layers),
        _digest=lambda: manifest.digest,
        _prepare=partial(_prepare_shard, store, manifest, cache),
        preview=None if all(map(store.is_here, files)) else partial(_small_files, store, files),
    )


def _small_files(store: Store, files: list[str]) -> Path:
    store.fetch(name for name in files if not name.endswith(".safetensors"))
    return store.folder


def _prepare_shard(
    store: Store, manifest: Manifest, cache: Cache, split: Split, _: bool
) -> StageWeights:
    if split != manifest.split:
        raise P2PError(
            f"{store.name} was cut as {split_text(manifest.split)} layers, but the pipeline uses "
            f"{split_text(split)}. Use shards from one run of shard.py."
        )
    store.fetch(name for name in manifest.files if name in store.sizes)
    verify(store, manifest, cache)
    return _weights_in(store.folder, manifest)


def _weights_in(folder: Path, manifest: Manifest) -> StageWeights:
    paths = {file: folder / file for file in manifest.files}
    return StageWeights(folder, {name: (paths[f], name) for name, f in manifest.tensors.items()})


def _prepare_whole(
    checkpoint: Checkpoint, rank: int, cache: Cache, split: Split, with_draft_head: bool
) -> StageWeights:
    store, whole = checkpoint.store, checkpoint
    _check_stage(split, rank, checkpoint.config)
    folder = cache.own / "stages-v1" / store.name.replace("/", "--")
    folder = folder / f"{store.revision}-{_digest(split)}" / f"shard_{rank}"
    if not with_draft_head and rank == len(split) - 1 and not (folder / MANIFEST).is_file():
        checkpoint = whole.without_draft_head()
    if checkpoint is not whole:
        folder = folder.parent.with_name(f"{folder.parent.name}-no-head") / folder.name
    tensors = checkpoint.layout.of_stage(layers_of(split, rank))
    files = sorted({tensor.file for tensor in tensors})
    if len(split) > 1 and not all(map(store.is_here, files)):
        return _download_stage(checkpoint, split, rank, cache, folder)

    store.fetch([*checkpoint.side_files, *files])
    paths = {file: store.folder / file for file in files}
    folder = store.folder
    texts = [name for name in checkpoint.side_files if name.endswith(".json")]
    is_utf8 = all(json.detect_encoding(_first_bytes(store, name)) == "utf-8" for name in texts)
    if not is_utf8 or misleads_vllm(store, checkpoint.metadata):
        folder = derive_folder(checkpoint, checkpoint.config, tensors, cache)
    return StageWeights(folder, {t.name: (paths[t.file], t.name) for t in tensors})


def _first_bytes(store: Store, name: str) -> bytes:
    return store.read(name, 0, min(4, store.sizes[name]))


def _download_stage(
    checkpoint: Checkpoint, split: Split, rank: int, cache: Cache, folder: Path
) -> StageWeights:
    """Cut this stage's shard straight from the Hub into the cache."""
    if (folder / MANIFEST).is_file():
        kept = open_folder(folder)
        manifest = read_record(kept, MANIFEST, Manifest)
        try:
            verify(kept, manifest, cache)
        except P2PError:
            pass  # writing it again repairs it
        else:
            return _weights_in(folder, manifest)
    check_space(checkpoint, split, {rank: folder})
    return _weights_in(folder, write_shard(checkpoint, split, rank, folder))


def _prepare_renumbered(
    checkpoint: Checkpoint, rank: int, cache: Cache, split: Split, _: bool
) -> StageWeights:
    store, layout = checkpoint.store, checkpoint.layout
    config = renumbered.whole_config(checkpoint.config, sum(split), store.where("config.json"))
    _check_stage(split, rank, config)
    if split[rank] != len(layout.layers):
        raise P2PError(
            f"{store.name} holds {len(layout.layers)} layers, but the split {split_text(split)} "
            f"gives rank {rank} {split[rank]}. Use shards from one run of prime-vllm."
        )
    named = {t.name: t for t in layout.outside_layers(rank == 0, rank == len(split) - 1)}
    for number, layer in zip(layers_of(split, rank), layout.layers, strict=True):
        named |= {f"{layout.prefix}{number}.{layout.within_layer(t)}": t for t in layer}

    store.fetch([*checkpoint.side_files, *sorted({t.file for t in named.values()})])
    renamed = [msgspec.structs.replace(tensor, name=name) for name, tensor in named.items()]
    return StageWeights(
        derive_folder(checkpoint, config, renamed, cache),
        {name: (store.folder / tensor.file, tensor.name) for name, tensor in named.items()},
    )


def _check_stage(split: Split, rank: int, config: Config) -> None:
    check_split(split, config)
    if not 0 <= rank < len(split):
        raise P2PError(f"the split {split_text(split)} has no stage for rank {rank}.")


def derive_folder(
    checkpoint: Checkpoint, config: Config, tensors: list[Tensor], cache: Cache
) -> Path:
    """A folder in the cache with this config and the checkpoint's other small files.

    It is named after its content, so stages that make it at the same time agree.
    """
    files = {name: checkpoint.read_side_file(name) for name in checkpoint.side_files}
    files["config.json"] = json.dumps(config.whole, indent=2).encode()
    # vLLM reads the headers in the model's folder to learn which modules are quantized and
    # whether there is a head. This file is a header alone.
    files["header.safetensors"] = encode_header(tensors, {})
    content = [(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()]
    folder = cache.own / "derived-v1" / _digest(content)
    for name, data in files.items():
        replace(folder / name, data)
    return folder


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
