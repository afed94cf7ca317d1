"""What a rank does, in order. vLLM is imported only once the stages agree."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from p2p.engine import environment
from p2p.engine.failures import explained
from p2p.errors import P2PError
from p2p.link.channel import Channel
from p2p.pipeline.devices import Share
from p2p.pipeline.drafter import Drafter, find_drafter, lend_embeddings
from p2p.pipeline.process import Reaper
from p2p.ring import handshake, options, speculation
from p2p.ring.messages import Hello, Plan, Setup
from p2p.ring.pacing import Pacer, max_depth
from p2p.settings import Settings
from p2p.shards.config import parse_config
from p2p.shards.locate import StageSource, StageWeights, locate

if TYPE_CHECKING:
    from p2p.engine.generator import Generator

log = logging.getLogger(__name__)

# What stages that share a GPU take of it between them, unless the user says.
_SHARED_GPU_UTILIZATION = 0.85


def find_source(settings: Settings, rank: int) -> StageSource:
    """Read the model's config and headers, and refuse what could never start."""
    stages = settings.world_size
    options.check_options(settings.engine_options, stages)
    if (settings.steps_in_flight or 1) > max_depth(stages):
        raise P2PError(f"--steps-in-flight can be {max_depth(stages)} at most.")
    source = locate(
        settings.model, rank, stages, revision=settings.revision, cache_dir=settings.download_dir
    )
    options.check_heads(settings.engine_options, parse_config(source.config, "config.json").text)
    return source


@contextmanager
def lead(
    settings: Settings, share: Share, on_open: Callable[[Channel], None] = lambda _: None
) -> Iterator["Generator"]:
    """Be rank 0. Leaving the context ends the run on every stage."""
    source = find_source(settings, 0)
    drafter = find_drafter(settings, _is_last(settings))
    with _open_channel(settings) as channel:
        on_open(channel)
        channel.join()
        hellos = {0: _hello(settings, source, drafter, share)}
        channel.tell_neighbours(hellos[0])
        while len(hellos) < settings.world_size:
            received = channel.receive(Hello)
            hellos[received.sender] = received.message
        in_order = [hellos[rank] for rank in sorted(hellos)]
        split = handshake.agree(in_order, settings.layers)
        channel.tell_neighbours(Plan(split))
        weights = _prepare(settings, source, split)
        guessing = drafter.prepare(_is_last(settings))

        with explained(0, "starting"):
            from p2p.engine.config import build_config, model_wide
            from p2p.engine.generator import Generator

            own = _on_share(_speculating(settings.engine_options, guessing), share)
            config = build_config(weights, len(split), own)
            if len(split) == 1:
                generator = Generator.alone(config)
            else:
                channel.tell_neighbours(
                    Setup(model_wide(config, own), config.num_speculative_tokens)
                )
                pacer = Pacer(len(split), settings.steps_in_flight)
                shared = [hello.shares_device for hello in in_order]
                generator = Generator.on_ring(config, channel, pacer, shared)
                assert generator.ring is not None
                generator.ring.stage.worker.transport.int8 = settings.activations == "int8"
        log.info("ready")
        yield generator
    generator.close()


def follow(settings: Settings, share: Share) -> None:
    """Be a rank above 0, until rank 0 ends the run."""
    source = find_source(settings, settings.rank)
    drafter = find_drafter(settings, _is_last(settings))
    with _open_channel(settings) as channel:
        channel.join()
        channel.send(0, _hello(settings, source, drafter, share))
        channel.receive(Hello)
        split = channel.receive(Plan).message.split
        if settings.layers not in (None, split):
            log.warning("using rank 0's cut %s, not this rank's %s", split, settings.layers)
        weights = _prepare(settings, source, split)
        guessing = drafter.prepare(_is_last(settings))

        with explained(settings.rank, "starting"):
            from p2p.engine.config import build_config, needs_embeddings
            from p2p.engine.stage import Stage

            setup = channel.receive(Setup, waiting_for="rank 0 to fetch its weights").message
            adopted, notes = options.adopt(settings.engine_options, setup.options)
            for note in notes:
                log.warning("%s", note)
            if guessing and not setup.draft_tokens:
                log.warning("not speculating, since rank 0 does not")
            adopted = _speculating(adopted, speculation.adopt(guessing, setup.draft_tokens))
            config = build_config(weights, len(split), _on_share(adopted, share))
            if _is_last(settings) and needs_embeddings(config):
                lend_embeddings(settings, weights, split)
        Stage(config, channel, share.stages_on_gpu > 1).follow()


@contextmanager
def _open_channel(settings: Settings) -> Iterator[Channel]:
    reaper = Reaper()
    with Channel(settings.link_options, reaper.arm) as channel:
        try:
            yield channel
        finally:
            reaper.stand_down()


def _hello(settings: Settings, source: StageSource, drafter: Drafter, share: Share) -> Hello:
    return Hello(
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
        options=options.matched(settings.engine_options) | drafter.to_match,
        shares_device=share.stages_on_gpu > 1,
    )


def _prepare(settings: Settings, source: StageSource, split: tuple[int, ...]) -> StageWeights:
    first = sum(split[: settings.rank])
    last = first + split[settings.rank] - 1
    log.info("loading layers %d to %d of %d from %s", first, last, sum(split), settings.model)
    weights = source.prepare(split)
    environment.prepare(settings.rank, split, settings.log_level)
    return weights


def _is_last(settings: Settings) -> bool:
    return settings.rank == settings.world_size - 1


def _speculating(
    engine_options: dict[str, Any], config: speculation.Speculation | None
) -> dict[str, Any]:
    others = speculation.without_speculation(engine_options)
    return others if config is None else others | {"speculative_config": config}


def _on_share(engine_options: dict[str, Any], share: Share) -> dict[str, Any]:
    if share.stages_on_gpu == 1:
        return engine_options
    whole = engine_options.get("gpu_memory_utilization", _SHARED_GPU_UTILIZATION)
    return engine_options | {
        "gpu_memory_utilization": whole / share.stages_on_gpu,
        # It would grow into whatever is free, which here is the other stages' share.
        "enable_extensible_kv_cache": False,
    }
