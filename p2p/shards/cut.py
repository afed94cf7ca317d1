"""The work of `p2p shard`: plan the cut, refuse what would fail, then write and upload."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from p2p.errors import P2PError
from p2p.shards import renumbered
from p2p.shards.checkpoint import Checkpoint, read_checkpoint
from p2p.shards.files import disk_errors
from p2p.shards.manifest import MANIFEST, find_manifest
from p2p.shards.naming import open_store
from p2p.shards.plan import Split, balance, check_split, kv_bytes_per_token, layers_of
from p2p.shards.store import Cache
from p2p.shards.weight_files import INDEX
from p2p.shards.write import check_space, earlier_work, write_shard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StagePlan:
    layers: range
    weight_bytes: int
    kv_bytes_per_token: int | None


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    split: Split

    @property
    def left_out(self) -> list[str]:
        """The model's files that go into no shard."""
        model = self.checkpoint
        return sorted(model.store.sizes.keys() - {*model.side_files, *model.metadata, INDEX})

    def stage(self, index: int) -> StagePlan:
        model, layers = self.checkpoint, layers_of(self.split, index)
        return StagePlan(
            layers,
            sum(tensor.size for tensor in model.layout.of_stage(layers)),
            kv_bytes_per_token(model.layout, model.config, model.dtype, layers),
        )


@disk_errors()
def plan_cut(
    model: str,
    shares: Sequence[float],
    *,
    layers: Split | None = None,
    revision: str | None = None,
    cache_dir: Path | None = None,
) -> Plan:
    """Cut `model` into `layers`, or else so that bytes go by `shares`. Reads only headers."""
    store = open_store(model, revision, Cache.at(cache_dir))
    if revision and store.revision is None:
        raise P2PError(f"--revision is for a Hub name, and {model} is a folder. Drop one of them.")
    if manifest := find_manifest(store):
        raise P2PError(
            f"{model} is already a shard ({manifest.index} of {len(manifest.split)}). "
            f"Cut the whole model, {manifest.source}."
        )
    checkpoint = read_checkpoint(store)
    if renumbered.position("", checkpoint.config, 1):
        raise P2PError(f"{model} is already a shard, made by prime-vllm. Cut the whole model.")
    checkpoint.check_side_files()
    split = layers or balance(checkpoint.layout, checkpoint.config, shares)
    check_split(split, checkpoint.config)
    return Plan(checkpoint, split)


@disk_errors()
def carry_out(
    plan: Plan, indices: Sequence[int], local_dir: Path, remote: str | None, private: bool | None
) -> None:
    """Write these shards under `local_dir`, and upload each as `remote`-INDEX.COUNT if given.

    Unless `private` is given, the repos are private if the model is not open to all already.
    """
    checkpoint, split = plan.checkpoint, plan.split
    if (local_dir / "config.json").exists():
        raise P2PError(f"{local_dir} holds a model. Give the shards a --local-dir of their own.")
    folders = {index: local_dir / f"shard_{index}" for index in indices}
    repos = {index: f"{remote}-{index}.{len(split)}" for index in indices} if remote else {}
    for index, folder in folders.items():
        earlier_work(checkpoint, split, index, folder)
    check_space(checkpoint, split, folders)
    if repos:
        from p2p.shards import upload  # its HTTP client is slow to import

        upload.check_account(repos.values())
        if private is None and not checkpoint.store.is_open_to_all():
            private = True
        for repo in repos.values():
            upload.check_visibility(repo, private)

    for index, folder in folders.items():
        manifest = write_shard(checkpoint, split, index, folder)
        log.info("%s is ready", folder)
        if repos:
            upload.upload(folder, [*manifest.files, MANIFEST], repos[index], private)
