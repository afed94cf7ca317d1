"""Finds the config and the headers of whatever `--model` names."""

from dataclasses import replace
from pathlib import Path

from p2p.errors import P2PError
from p2p.planning.model import Model, from_config, from_headers
from p2p.planning.precision import quantization
from p2p.shards import renumbered
from p2p.shards.checkpoint import read_checkpoint
from p2p.shards.config import MAX_CONFIG_BYTES, Config, read_config
from p2p.shards.files import disk_errors, parse_object
from p2p.shards.headers import Tensor, read_header
from p2p.shards.layout import Layout, find_layout
from p2p.shards.manifest import WEIGHT_FILE, find_manifest
from p2p.shards.naming import open_store
from p2p.shards.store import Cache, Store, open_folder

# Older versions of ModelOpt state the quantization here, and not in config.json.
_QUANT_FILE = "hf_quant_config.json"
_NO_WEIGHTS = "no weights were given"


@disk_errors()
def read_model(name: str, revision: str | None = None, cache_dir: Path | None = None) -> Model:
    """`name` is a config file, a folder with a model or its shards, or a Hub name."""
    path = Path(name).expanduser()
    if path.is_file():
        config = read_config(_OneFile(name, path, {"config.json": path.stat().st_size}, None))
        if path.name == "config.json":
            config = _with_quant_file(config, open_folder(path.parent))
        return from_config(config, name, _NO_WEIGHTS)
    if path.suffix == ".json":
        raise P2PError(f"there is no file {name}. Give a config.json, a folder or a Hub name.")

    store = open_store(name, revision, Cache.at(cache_dir), part="shard_0")
    config, where = _with_quant_file(read_config(store), store), store.where("config.json")
    if not any(map(WEIGHT_FILE.fullmatch, store.sizes)) and renumbered.position(
        store.public_name, config, 1
    ):
        raise P2PError(f"{store.name} is a shard made by prime-vllm. Give the whole model.")
    try:
        layout = _read_layout(store, config)
    except P2PError as error:
        return from_config(config, where, str(error).split(". ")[0].rstrip("."))
    return from_headers(config, where, layout)


def _read_layout(store: Store, config: Config) -> Layout:
    if not any(name.endswith(".safetensors") for name in store.sizes):
        raise P2PError(_NO_WEIGHTS)
    if not (manifest := find_manifest(store)):
        return read_checkpoint(store).layout
    tensors: dict[str, Tensor] = {}
    for index in range(len(manifest.split)):
        folder = store.folder.with_name(f"shard_{index}")
        shard = open_folder(folder) if folder.is_dir() else None
        other = shard and find_manifest(shard)
        if not shard or not other or other.fingerprint != manifest.fingerprint:
            raise P2PError(f"shard {index} is not here")
        for file in filter(WEIGHT_FILE.fullmatch, shard.sizes):
            tensors |= {tensor.name: tensor for tensor in read_header(shard, file).tensors}
    return find_layout(list(tensors.values()), config, store.name)


def _with_quant_file(config: Config, store: Store) -> Config:
    if quantization(config) or _QUANT_FILE not in store.sizes:
        return config
    stated = parse_object(store.read_whole(_QUANT_FILE, MAX_CONFIG_BYTES), store.where(_QUANT_FILE))
    inner = stated.get("quantization")
    stated = {"quant_method": "modelopt"} | (inner if isinstance(inner, dict) else stated)
    return replace(config, whole=config.whole | {"quantization_config": stated})


class _OneFile(Store):
    """A config under any name."""

    def where(self, file: str) -> str:
        return self.name

    def read_whole(self, file: str, limit: int) -> bytes:
        self.check_size(file, limit)
        return self.folder.read_bytes()
