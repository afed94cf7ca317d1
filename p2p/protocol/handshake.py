"""Decides whether the stages hold parts of one model, and how its layers are split."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from p2p.errors import P2PError
from p2p.protocol.messages import Hello

# These say where and how a checkpoint was saved, not what it computes.
_PROVENANCE = {"_name_or_path", "transformers_version", "use_cache", "shard_idx", "num_shards"}
_SAME_MODEL = "Give every rank the same model, or shards from one run of shard.py."


class Disagreement(P2PError):
    """The stages would not compute one model together."""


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


def agree(hellos: Sequence[Hello], layers: Sequence[int] | None = None) -> tuple[int, ...]:
    """Each stage's layer count, from every rank's hello and the cut that the user asked for."""
    if len({hello.fingerprint for hello in hellos}) > 1:
        # GLM-4.5 is named like a shard. Only true shards hold other weights on each stage.
        hellos = [hello.as_shard or hello for hello in hellos]
    for rank, hello in enumerate(hellos):
        _check_place(hello, rank, len(hellos))
    _check_where_known("the revision", [hello.revision for hello in hellos])
    for rank, hello in enumerate(hellos[1:], 1):
        _check_same_model(hellos[0], hello, rank)
    _check_where_known("the weights' digest", [hello.digest for hello in hellos])

    cut = _renumbered_split(hellos) if hellos[0].kind == "renumbered" else _shard_split(hellos)
    if layers is None:
        split = cut or hellos[0].split
        assert split is not None
        return split
    asked = tuple(layers)
    if cut is not None and cut != asked:
        raise Disagreement(
            f"--layers asks for {_commas(asked)}, but the shards are cut {_commas(cut)}. "
            "Leave --layers out, or cut the model again."
        )
    if cut is None and (len(asked) != len(hellos) or sum(asked) != hellos[0].num_layers):
        raise Disagreement(
            f"--layers {_commas(asked)} must give {len(hellos)} counts, one for each stage, "
            f"that add up to the model's {hellos[0].num_layers} layers."
        )
    return asked


def _check_place(hello: Hello, rank: int, stages: int) -> None:
    if hello.count is not None and hello.count != stages:
        raise Disagreement(
            f"rank {rank} holds a shard of a model cut in {hello.count}, but WORLD_SIZE is "
            f"{stages}. Run {hello.count} stages, or cut the model with --num-shards {stages}."
        )
    if hello.index is not None and hello.index != rank:
        raise Disagreement(
            f"rank {rank} holds shard {hello.index} of {stages}, but needs shard {rank}. "
            f"Start it with shard {rank} as its --model."
        )


def _check_where_known(field: str, values: Sequence[str | None]) -> None:
    known = [(rank, value) for rank, value in enumerate(values) if value]
    for other in known[1:]:
        if other[1] != known[0][1]:
            raise Disagreement(_clash(field, known[0], other, _SAME_MODEL))


def _check_same_model(first: Hello, other: Hello, rank: int) -> None:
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


def _renumbered_split(hellos: Sequence[Hello]) -> tuple[int, ...]:
    holders: dict[str | None, int] = {}
    for rank, hello in enumerate(hellos):
        if (earlier := holders.setdefault(hello.layers_fingerprint, rank)) != rank:
            raise Disagreement(
                f"ranks {earlier} and {rank} hold the same layers. Give each rank its own shard."
            )
    return tuple(hello.num_layers for hello in hellos)


def _shard_split(hellos: Sequence[Hello]) -> tuple[int, ...] | None:
    """The cut that the shards fix; None if every rank holds the whole model."""
    cuts = [(rank, hello.split) for rank, hello in enumerate(hellos) if hello.kind == "shard"]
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
