"""Finds the files of a model that drafts, and what it needs of the model that it drafts for."""

import hashlib
import json
from dataclasses import dataclass

from p2p.errors import P2PError
from p2p.protocol import handshake, speculation
from p2p.protocol.speculation import Speculation
from p2p.settings import Settings
from p2p.shards.config import MAX_CONFIG_BYTES
from p2p.shards.files import disk_errors, parse_object
from p2p.shards.locate import StageWeights, locate
from p2p.shards.manifest import MANIFEST
from p2p.shards.naming import open_store
from p2p.shards.store import Cache, Store


@dataclass(frozen=True)
class DraftModel:
    """The speculation that a rank was asked for, before any weights are downloaded."""

    config: Speculation | None
    store: Store | None = None
    digest: str | None = None  # of its config.json, which is all that earlier stages read

    @property
    def to_match(self) -> dict[str, str]:
        return speculation.to_match(self.config, self.digest)

    @property
    def is_models_own(self) -> bool:
        return speculation.may_be_a_head(self.config) and self.store is None

    @disk_errors()
    def prepare(self, runs_here: bool) -> Speculation | None:
        if self.config is None or self.store is None:
            return self.config
        files = [name for name in self.store.sizes if name.endswith((".json", ".py"))]
        self.store.fetch(files + _weight_files(self.store) * runs_here)
        kept = {key: value for key, value in self.config.items() if key != "revision"}
        return kept | {"model": str(self.store.folder)}


@disk_errors()
def find_draft_model(settings: Settings, runs_here: bool) -> DraftModel:
    config = speculation.asked_for(
        settings.engine_options,
        settings.speculate,
        settings.draft_model,
        settings.draft_tokens,
        settings.world_size,
    )
    if config is None or "model" not in config:
        return DraftModel(config)
    try:
        store = open_store(config["model"], config.get("revision"), Cache.at(settings.download_dir))
        if MANIFEST in store.sizes:
            raise P2PError(f"{store.name} is a shard. Give a whole model.")
        if "config.json" not in store.sizes:
            raise P2PError(f"{store.name} has no config.json.")
        if runs_here and not _weight_files(store):
            raise P2PError(f"{store.name} has no weights, and the last stage needs them.")
        text = store.read_whole("config.json", MAX_CONFIG_BYTES)
        described = parse_object(text, store.where("config.json"))
    except P2PError as error:
        raise P2PError(f"the draft model: {error}") from None
    flat = json.dumps(handshake.comparable_config(described, False), sort_keys=True)
    return DraftModel(config, store, hashlib.sha256(flat.encode()).hexdigest()[:12])


def _weight_files(store: Store) -> list[str]:
    """Many EAGLE heads come only as PyTorch files, of which vLLM reads tensors and no code."""
    safe = [name for name in store.sizes if name.endswith(".safetensors")]
    return safe or [n for n in store.sizes if n.startswith("pytorch_model") and n.endswith(".bin")]


def lend_embeddings(settings: Settings, weights: StageWeights, split: tuple[int, ...]) -> None:
    """Add the token embeddings, which a draft head reads, to the last stage's weights."""
    if any(map(_is_embedding, weights.tensors)):
        return
    try:
        source = locate(
            settings.model,
            0,
            len(split),
            revision=settings.revision,
            cache_dir=settings.download_dir,
        )
    except P2PError:
        source = None
    if source is None or source.index not in (None, 0):
        raise P2PError(
            f"the draft head needs the token embeddings, which rank {settings.rank}'s shard lacks. "
            "Give this rank the whole model, or a folder that holds shard_0 too."
        )
    # Of a whole model, a first stage of one layer is the least that can be fetched.
    least = (1, sum(split) - 1) if source.kind == "whole" else split
    tensors = source.prepare(least).tensors
    weights.tensors.update({name: at for name, at in tensors.items() if _is_embedding(name)})


def _is_embedding(name: str) -> bool:
    return any(
        part in name for part in (".embed_tokens.", ".embeddings.", ".embedding.", ".embed.")
    )
