"""Decides whether the stages hold parts of one model, and how its layers are split."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from p2p.errors import P2PError
from p2p.protocol.messages import Hello, Offer, Stage

# These say where and how a checkpoint was saved, not what it computes.
_PROVENANCE = {"_name_or_path", "transformers_version", "use_cache", "shard_idx", "num_shards"}
_SAME_MODEL = "Give every rank the same model, or shards from one run of shard.py."


class Disagreement(P2PError):
    """The stages would not compute one model together."""


class FixedPlanner:
    """For nodes that were given their ranks by hand. Its first cut holds for every later plan."""

    def __init__(self, layers: Sequence[int] | None, stages: int) -> None:
        self._layers, self._stages = layers, stages
        self._split: tuple[int, ...] | None = None

    def stages_for(self, hellos: Sequence[tuple[str, Hello]]) -> tuple[Stage, ...]:
        nodes = [node for node, hello in hellos for _ in hello.offers]
        offers = [offer for _, hello in hellos for offer in hello.offers]
        if len(offers) != self._stages or not all(hello.offers for _, hello in hellos):
            raise Disagreement(f"the ranks offer {len(offers)} stages, not {self._stages}.")
        split = agree(offers, self._layers)
        if self._split not in (None, split):
            raise Disagreement(
                f"the new stage's shard is of the cut {split}, but rank 0 runs {self._split}."
            )
        self._split = split
        drafts = offers[0].wants_draft_head
        return tuple(
            Stage(node, layers, offer.shares_device, has_draft_head=offer.has_draft_head and drafts)
            for node, layers, offer in zip(nodes, split, offers, strict=True)
        )


def comparable_config(config: Mapping[str, Any], renumbered: bool) -> dict[str, str]:
    """A model's config as flat text.

    A renumbered shard's config may describe its own layers alone, so its layer count is left out,
    and so are lists, which can have an entry for each layer.
    """
    flat: dict[str, str] = {}
    for key, value in config.items():
        per_shard = isinstance(value, list) or key == "num_hidden_layers"
        if key in _PROVENANCE or (renumbered and per_shard):
            continue
        if isinstance(value, dict):
            flat |= {f"{key}.{k}": v for k, v in comparable_config(value, renumbered).items()}
        else:
            flat[key] = json.dumps(value)
    return flat


def agree(offers: Sequence[Offer], layers: Sequence[int] | None = None) -> tuple[int, ...]:
    """Each stage's layer count, from every rank's offer and the cut that the user asked for."""
    if len({offer.fingerprint for offer in offers}) > 1:
        # GLM-4.5 is named like a shard. Only true shards hold other weights on each stage.
        offers = [offer.as_shard or offer for offer in offers]
    for rank, offer in enumerate(offers):
        _check_place(offer, rank, len(offers))
    _check_where_known("the revision", [offer.revision for offer in offers])
    for rank, offer in enumerate(offers[1:], 1):
        _check_same_model(offers[0], offer, rank)
    _check_where_known("the weights' digest", [offer.digest for offer in offers])

    cut = _renumbered_split(offers) if offers[0].kind == "renumbered" else _shard_split(offers)
    if layers is None:
        split = cut or offers[0].split
        assert split is not None
        return split
    asked = tuple(layers)
    if cut is not None and cut != asked:
        raise Disagreement(
            f"--layers asks for {_commas(asked)}, but the shards are cut {_commas(cut)}. "
            "Leave --layers out, or cut the model again."
        )
    if cut is None and (len(asked) != len(offers) or sum(asked) != offers[0].num_layers):
        raise Disagreement(
            f"--layers {_commas(asked)} must give {len(offers)} counts, one for each stage, "
            f"that add up to the model's {offers[0].num_layers} layers."
        )
    return asked


def _check_place(offer: Offer, rank: int, stages: int) -> None:
    if offer.count is not None and offer.count != stages:
        raise Disagreement(
            f"rank {rank} holds a shard of a model cut in {offer.count}, but WORLD_SIZE is "
            f"{stages}. Run {offer.count} stages, or cut the model with --num-shards {stages}."
        )
    if offer.index is not None and offer.index != rank:
        raise Disagreement(
            f"rank {rank} holds shard {offer.index} of {stages}, but needs shard {rank}. "
            f"Start it with shard {rank} as its --model."
        )


def _check_where_known(field: str, values: Sequence[str | None]) -> None:
    known = [(rank, value) for rank, value in enumerate(values) if value]
    for other in known[1:]:
        if other[1] != known[0][1]:
            raise Disagreement(_clash(field, known[0], other, _SAME_MODEL))


def _check_same_model(first: Offer, other: Offer, rank: int) -> None:
    def same(field: str, mine: object, theirs: object, fix: str = _SAME_MODEL) -> None:
        if mine != theirs:
            raise Disagreement(_clash(field, (0, mine), (rank, theirs), fix))

    same("the vLLM version", first.vllm_version, other.vllm_version, "Install the same on both.")
    if "renumbered" in (first.kind, other.kind):
        kinds = {"shard": "a shard", "whole": "a whole model", "renumbered": "a prime-vllm shard"}
        same("the kind of checkpoint", kinds[first.kind], kinds[other.kind])
    same("the checkpoint dtype", first.checkpoint_dtype, other.checkpoint_dtype)
    for key in sorted(first.config.keys() | other.config.keys()):
        same(f"{key} in config.json", first.config.get(key), other.config.get(key))
    same("the weights' fingerprint", first.fingerprint, other.fingerprint)
    for key in sorted(first.options.keys() | other.options.keys()):
        fix = (
            "This option can name code or files, so no stage takes it from another: give it to all."
        )
        same(f"the engine option {key}", first.options.get(key), other.options.get(key), fix)


def _renumbered_split(offers: Sequence[Offer]) -> tuple[int, ...]:
    holders: dict[str | None, int] = {}
    for rank, offer in enumerate(offers):
        if (earlier := holders.setdefault(offer.layers_fingerprint, rank)) != rank:
            raise Disagreement(
                f"ranks {earlier} and {rank} hold the same layers. Give each rank its own shard."
            )
    return tuple(offer.num_layers for offer in offers)


def _shard_split(offers: Sequence[Offer]) -> tuple[int, ...] | None:
    """The cut that the shards fix; None if every rank holds the whole model."""
    cuts = [(rank, offer.split) for rank, offer in enumerate(offers) if offer.kind == "shard"]
    for cut in cuts[1:]:
        if cut[1] != cuts[0][1]:
            raise Disagreement(_clash("the layers in each stage", cuts[0], cut, _SAME_MODEL))
    return cuts[0][1] if cuts else None


def _clash(field: str, one: tuple[int, object], other: tuple[int, object], fix: str) -> str:
    sides = (
        f"rank {rank} has {'none' if value is None else str(value)[:200]}"
        for rank, value in (one, other)
    )
    return f"stages disagree on {field}: {', '.join(sides)}. {fix}"


def _commas(counts: Sequence[int]) -> str:
    return ",".join(map(str, counts))
