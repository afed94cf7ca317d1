"""The systems that a benchmark compares, set up alike."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from p2p.cli.bench.cases import Case, Emulation, Link, System
from p2p.cli.bench.models import fetch_model
from p2p.cli.bench.runs import Workload
from p2p.errors import P2PError
from p2p.node.holding import find_source
from p2p.settings import Settings

BASELINES = ("alone", "lockstep", "plain", "stock", "transformers")
# Several engines run at once, and each would in time write to all of a default-sized cache.
_KV_CACHE_BYTES = 1 << 30
_EMULATED_STEP_TOKENS = 8192  # what vLLM gives most GPUs
_PLAIN = {"speculate": "off", "draft_model": None, "draft_tokens": None, "activations": "exact"}


def on_this_machine(settings: Settings, requests: int) -> Settings:
    """With its models downloaded, as no host has a route out, and room for `requests` at once."""

    def folder(name: str, revision: str | None = None) -> str:
        path = Path(name).expanduser()
        if not path.is_dir() and (name.count("/") > 1 or name.startswith((".", "/", "~"))):
            raise P2PError(f"{name} is not a folder. Give a model's folder, or its Hub name.")
        path = path if path.is_dir() else fetch_model(name, revision, settings.download_dir)
        return str(path.absolute())

    options = settings.engine_options
    update: dict[str, Any] = {
        "model": folder(settings.model, settings.revision),
        "revision": None,
        "draft_model": settings.draft_model and folder(settings.draft_model),
        "max_num_seqs": options.get("max_num_seqs", max(256, requests)),
        "engine_args": {"kv_cache_memory_bytes": _KV_CACHE_BYTES} | settings.engine_args,
    }
    return settings.model_copy(update=update)


def ring(
    settings: Settings, stages: int = 2, cores: int = 1, emulation: Emulation | None = None
) -> System:
    source = find_source(settings.model_copy(update={"world_size": stages}), 0)
    if source.kind != "whole":
        raise P2PError(
            f"{settings.model} is in shards. Give the whole model, and --layers to cut it."
        )
    if settings.layers and sum(settings.layers) != source.num_layers:
        raise P2PError(f"--layers must add up to the model's {source.num_layers} layers.")
    if emulation and "max_num_batched_tokens" not in settings.engine_options:
        settings = settings.model_copy(update={"max_num_batched_tokens": _EMULATED_STEP_TOKENS})
    return System(ring_name(settings, stages), settings, stages, "ring", cores, emulation)


def ring_name(settings: Settings, stages: int) -> str:
    parts = [f"ring of {stages}"]
    parts += ["n-gram"] if settings.speculate == "ngram" else []
    parts += ["no drafts"] if settings.speculate == "off" else []
    parts += ["draft model"] if settings.draft_model else []
    parts += ["int8"] if settings.activations == "int8" else []
    return ", ".join(parts)


def plain(of: System) -> System:
    """The same ring with no speculation and exact activations."""
    settings = of.settings.model_copy(update=_PLAIN)
    return replace(of, name=ring_name(settings, of.stages), settings=settings)


def alone(of: System) -> System:
    settings = plain(of).settings.model_copy(update={"steps_in_flight": None})
    return replace(of, name="one process", settings=settings, stages=1)


def stock(of: System) -> System:
    return replace(plain(of), name="stock vLLM PP", kind="stock", cut_of=of)


def transformers(of: System) -> System:
    return replace(alone(of), name="Transformers", kind="transformers")


def compare(
    system: System,
    baselines: Collection[str],
    links: Sequence[Link | None],
    workloads: Sequence[Workload],
) -> list[Case]:
    """Every workload on a ring and its baselines, at every link."""
    linked = [plain(system)] if "plain" in baselines else []
    linked += [stock(system)] if "stock" in baselines else []
    unlinked = [alone(system)] if "alone" in baselines else []
    unlinked += [transformers(system)] if "transformers" in baselines else []
    cases = []
    for link in links:
        for workload in workloads:
            cases.append(Case(system, workload, link))
            cases += [Case(system, workload, link, lockstep=True)] * ("lockstep" in baselines)
            cases += [Case(other, workload, link) for other in linked]
    return cases + [Case(other, workload) for workload in workloads for other in unlinked]
