"""What can be known of a config's model before a job starts."""

from dataclasses import dataclass
from pathlib import Path

from p2p.batch.runs import server_flags
from p2p.batch.runs.config import Config
from p2p.doctor.weights import weigh
from p2p.errors import P2PError
from p2p.shards.files import size_text
from p2p.shards.locate import locate
from p2p.shards.store import Cache, open_store


@dataclass(frozen=True)
class Model:
    folder: Path | None  # with its tokenizer; None if another server's model is not here
    max_length: int | None  # of a prompt and its answer; None leaves it to the model
    trusts_code: bool
    fingerprint: str | None = None


def inspect(config: Config) -> Model:
    """For our own pipeline, refuses flags or weights that would fail every job."""
    flags = server_flags.given(config)
    length = str(flags.get("max_model_len"))
    limits = (int(length) if length.isdecimal() else None, bool(flags.get("trust_remote_code")))
    if not config.is_own_pipeline:
        name = config.place(str(flags.get("model", config.model)))
        try:
            return Model(open_store(name, None, Cache.at(None), "shard_0").folder, *limits)
        except P2PError:
            return Model(None, *limits)

    settings = server_flags.settings(config)
    stages = config.num_nodes_per_inference_server * (settings.stages or 1)
    missing = sum(weigh(settings, rank, stages).missing_bytes for rank in range(stages))
    if missing and config.env_vars["HF_HUB_OFFLINE"] in ("1", "true"):
        raise P2PError(
            f"{size_text(missing)} of {config.model} is not downloaded, and jobs work offline. "
            f"Run `hf download {config.model}`."
        )
    name, revision, cache_dir = settings.model, settings.revision, settings.download_dir
    source = locate(name, 0, stages, revision=revision, cache_dir=cache_dir)
    store = open_store(name, revision, Cache.at(cache_dir), "shard_0")
    return Model(store.folder, *limits, source.fingerprint)
