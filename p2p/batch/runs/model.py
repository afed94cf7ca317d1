"""What can be known of a config's model before a job starts."""

from dataclasses import dataclass
from pathlib import Path

from p2p.batch.runs import server_flags
from p2p.batch.runs.config import Config
from p2p.errors import P2PError
from p2p.node.weights import weigh
from p2p.settings import Settings
from p2p.shards import pooling
from p2p.shards.config import read_config
from p2p.shards.files import size_text
from p2p.shards.locate import locate
from p2p.shards.naming import open_store
from p2p.shards.store import Cache, Store


@dataclass(frozen=True)
class Model:
    folder: Path | None  # with its tokenizer; None if another server's model is not here
    max_length: int | None  # of a prompt and its answer, if it is known
    trusts_code: bool
    fingerprint: str | None = None


def inspect(config: Config) -> Model:
    """For our own pipeline, refuses flags or weights that would fail every job."""
    flags = server_flags.given(config)
    length = str(flags.get("max_model_len"))
    given = int(length) if length.isdecimal() else None
    trusts_code = bool(flags.get("trust_remote_code"))
    if not config.is_own_pipeline:
        try:
            name = config.place(str(flags.get("model", config.model)))
            store = open_store(name, None, Cache.at(None))
            return Model(store.folder, given or _own_length(store), trusts_code)
        except P2PError:
            return Model(None, given, False)

    settings = server_flags.settings(config)
    fingerprint = _check_weights(config, settings)
    cache = Cache.at(settings.download_dir)
    store = open_store(settings.model, settings.revision, cache, "shard_0")
    return Model(store.folder, given or _own_length(store), trusts_code, fingerprint)


def _check_weights(config: Config, settings: Settings) -> str:
    """Their fingerprint, which does not depend on how they are cut."""
    stages = config.num_nodes_per_inference_server * (settings.stages or 1)
    missing = sum(weigh(settings, rank, stages).missing_bytes for rank in range(stages))
    if missing and config.is_offline:
        raise P2PError(
            f"{size_text(missing)} of {config.model} is not downloaded, and jobs work offline. "
            f"Run `hf download {config.model}`."
        )
    return locate(
        settings.model, 0, stages, revision=settings.revision, cache_dir=settings.download_dir
    ).fingerprint


def _own_length(store: Store) -> int | None:
    if length := pooling.max_length(store):
        return length
    config = read_config(store)
    rope = config.text.get("rope_scaling") or config.text.get("rope_parameters")
    kind = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
    # Other scaling may reach past the config's number, by rules that are the server's.
    is_plain = kind in (None, "default", "llama3")
    return config.number("max_position_embeddings", "n_positions") if is_plain else None
