"""What a node has for one stage: where the weights are, and which devices run them."""

import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from p2p.errors import P2PError
from p2p.machine.devices import Share
from p2p.node.draft_model import find_draft_model
from p2p.planning.pacing import max_depth
from p2p.protocol import handshake, options
from p2p.protocol.messages import Assignment, Offer
from p2p.settings import Settings
from p2p.shards import pooling
from p2p.shards.adapters import Adapter, read_adapters
from p2p.shards.config import parse_config
from p2p.shards.locate import StageSource, StageWeights, locate

log = logging.getLogger(__name__)


@dataclass
class Seat:
    """What a worker knows of its node."""

    settings: Settings  # with the stage's rank
    share: Share


class Holding(Seat):
    def __init__(self, settings: Settings, share: Share) -> None:
        """For the stage that `settings.rank` names. It downloads no weights."""
        super().__init__(settings, share)
        self._is_last = settings.rank == settings.world_size - 1
        self._source = find_source(settings, settings.rank)
        self._draft_model = find_draft_model(settings, self._is_last)
        self.offer, self.preview = self._offer(self._source), self._source.preview

    def prepare(self, split: tuple[int, ...], with_draft_head: bool = True) -> Assignment:
        """Download what is missing of the stage's weights, and check them."""
        settings, rank = self.settings, self.settings.rank
        if len(split) != settings.world_size:
            raise P2PError(f"rank 0 plans {len(split)} stages, not {settings.world_size}.")
        if settings.layers not in (None, split):
            log.warning("using rank 0's cut %s, not this rank's %s", split, settings.layers)
        first = sum(split[:rank])
        layers = f"{first} to {first + split[rank] - 1} of {sum(split)}"
        log.info("loading layers %s from %s", layers, settings.model, extra={"rank": rank})
        weights = self._source.prepare(split, with_draft_head)
        tensors = {name: (str(file), stored) for name, (file, stored) in weights.tensors.items()}
        speculation = self._draft_model.prepare(self._is_last)
        return Assignment(split, str(weights.folder), tensors, speculation)

    def _offer(self, source: StageSource) -> Offer:
        by_default = self.settings.speculate is None and self._draft_model.config is None
        return Offer(
            vllm_version=version("vllm").partition("+")[0],
            kind=source.kind,
            index=source.index,
            count=source.count,
            num_layers=source.num_layers,
            split=source.split,
            revision=source.revision,
            checkpoint_dtype=source.checkpoint_dtype,
            fingerprint=source.fingerprint,
            layers_fingerprint=source.layers_fingerprint,
            config=handshake.comparable_config(source.config, source.kind == "renumbered"),
            options=options.matched(self.settings.engine_options) | self._draft_model.to_match,
            shares_device=self.share.stages_on_gpu > 1,
            digest=source.digest(),
            has_draft_head=source.has_draft_head,
            wants_draft_head=by_default or self._draft_model.is_models_own,
            as_shard=self._offer(source.as_shard) if source.as_shard else None,
        )


def find_source(settings: Settings, rank: int) -> StageSource:
    """Read the model's config and headers, and refuse what could never start."""
    stages = settings.world_size
    options.check_options(settings.engine_options, stages)
    if (settings.steps_in_flight or 1) > max_depth(stages):
        raise P2PError(f"--steps-in-flight can be {max_depth(stages)} at most.")
    source = locate(
        settings.model, rank, stages, revision=settings.revision, cache_dir=settings.download_dir
    )
    runner = settings.engine_options.get("runner", "auto")
    if stages > 1 and (runner == "pooling" or (runner == "auto" and source.is_embedder)):
        raise P2PError(pooling.ONE_STAGE_ONLY)
    options.check_heads(settings.engine_options, parse_config(source.config, "config.json").text)
    return source


def adapters_of(settings: Settings) -> list[Adapter]:
    """On rank 0. No other reads their files."""
    return read_adapters(tuple(settings.lora_modules or ()), settings.download_dir)


def weights_of(assignment: Assignment) -> StageWeights:
    tensors = {name: (Path(file), stored) for name, (file, stored) in assignment.tensors.items()}
    return StageWeights(Path(assignment.folder), tensors)
