"""What a rank does, in order. vLLM is imported only once the stages agree."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from p2p.engine import environment
from p2p.engine.failures import explained
from p2p.engine.leader import drain
from p2p.engine.leader.watchdog import Watchdog
from p2p.errors import P2PError
from p2p.machine.devices import Share
from p2p.node import convening, process
from p2p.node.draft_model import Drafter, find_drafter, lend_embeddings
from p2p.planning.pacing import Pacer, max_depth
from p2p.protocol import options, speculation
from p2p.protocol.messages import Setup
from p2p.protocol.recovery import Progress, Recall, StartOver
from p2p.settings import Settings
from p2p.shards.config import parse_config
from p2p.shards.locate import StageSource, StageWeights, locate
from p2p.transport.channel import Channel, StageLost

if TYPE_CHECKING:
    from p2p.engine.leader.executor import RingExecutor
    from p2p.engine.leader.generator import Generator
    from p2p.engine.stage.program import Stage

log = logging.getLogger(__name__)

# What stages that share a GPU take of it between them, unless the user says.
_SHARED_GPU_UTILIZATION = 0.85
_STARTED_WITH = dict(os.environ)


@dataclass(frozen=True)
class Leader:
    """What rank 0 builds its engine from."""

    config: Any  # vLLM's
    split: tuple[int, ...]
    channel: Channel
    watchdog: Watchdog
    load_ring: Callable[[], "RingExecutor | None"]  # None with one stage


class Engine(Protocol):
    def close(self) -> None: ...


E = TypeVar("E", bound=Engine)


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


def generator(leader: Leader) -> "Generator":
    from p2p.engine.leader.generator import Generator

    return Generator(leader.config, leader.load_ring(), leader.watchdog.progress)


def lead(settings: Settings, share: Share) -> AbstractContextManager["Generator"]:
    return lead_with(generator, settings, share)


@contextmanager
def lead_with(
    build: Callable[[Leader], E],
    settings: Settings,
    share: Share,
    on_open: Callable[[Channel, Progress], None] = lambda *_: None,
) -> Iterator[E]:
    """Be rank 0. Leaving the context ends the run on every stage."""
    source = find_source(settings, 0)
    drafter = find_drafter(settings, _is_last(settings))
    with _open_channel(settings) as (channel, watchdog):
        on_open(channel, watchdog.progress)
        hello = convening.hello(settings, source, drafter, share)
        convener = convening.Convener(channel, hello, settings.layers)
        convener.convene()
        split = convener.split
        weights, guessing = _prepare(settings, source, drafter, split)

        with explained(0, "starting"):
            from p2p.engine.config import build_config, model_wide

            own = _on_share(_speculating(settings.engine_options, guessing), share)
            config = build_config(weights, len(split), own)
            limits = {name: int(os.environ[name]) for name in options.LIMITS if name in os.environ}
            convener.set_up(Setup(model_wide(config, own), config.num_speculative_tokens, limits))
            load_ring = partial(_load_ring, settings, config, channel, convener, watchdog)
            engine = build(Leader(config, split, channel, watchdog, load_ring))
        channel.announce_ready()
        log.info("ready")
        yield engine
    engine.close()


def _load_ring(
    settings: Settings,
    config: Any,
    channel: Channel,
    convener: convening.Convener,
    watchdog: Watchdog,
) -> "RingExecutor | None":
    from p2p.engine.leader.executor import RingExecutor

    if channel.stages == 1:
        return None
    pacer = Pacer(channel.stages, settings.steps_in_flight)
    shared = convener.shared_devices
    ring = RingExecutor(config, channel, pacer, shared, convener.convene, watchdog.progress)
    watchdog.describe = ring.stage.describe
    ring.stage.worker.transport.int8 = settings.activations == "int8"
    return ring


def follow(settings: Settings, share: Share) -> None:
    """Be a rank above 0, until rank 0 ends the run."""
    source = find_source(settings, settings.rank)
    drafter = find_drafter(settings, _is_last(settings))
    hello = convening.hello(settings, source, drafter, share)
    recall, stage = Recall(), None
    with _open_channel(settings) as (channel, watchdog):
        try:
            while True:
                with suppress(StageLost):
                    recall.rewind()
                    plan = convening.attend(channel, hello)
                    prepare = partial(_prepare, settings, source, drafter, plan.split)
                    prepared = recall.once(plan, prepare)
                    with explained(settings.rank, "starting"):
                        import p2p.engine.config  # noqa: F401  while rank 0 imports it too

                    waiting_for = "rank 0 to fetch its weights"
                    setup = channel.receive(Setup, waiting_for=waiting_for).message
                    parts = settings, share, channel, watchdog, plan.split, setup, *prepared
                    stage = recall.once(setup, partial(_make_stage, *parts))
                    return stage.follow()
        except StartOver as cause:
            log.warning("loading again, because %s", cause)
            channel.leave(f"rank {settings.rank} is loading again, for the new rank 0.")
    if stage is not None:
        stage.close()
    _start_over(channel.typed_peer)


def _make_stage(
    settings: Settings,
    share: Share,
    channel: Channel,
    watchdog: Watchdog,
    split: tuple[int, ...],
    setup: Setup,
    weights: StageWeights,
    guessing: speculation.Speculation | None,
) -> "Stage":
    with explained(settings.rank, "starting"):
        from p2p.engine.config import build_config, needs_embeddings
        from p2p.engine.stage.program import Stage

        for name in options.LIMITS:
            os.environ.pop(name, None)
            if name in setup.limits:
                os.environ[name] = str(setup.limits[name])
        adopted, notes = options.adopt(settings.engine_options, setup.options)
        for note in notes:
            log.warning("%s", note)
        if guessing and not setup.draft_tokens:
            log.warning("not speculating, since rank 0 does not")
        adopted = _speculating(adopted, speculation.adopt(guessing, setup.draft_tokens))
        config = build_config(weights, len(split), _on_share(adopted, share))
        if _is_last(settings) and needs_embeddings(config):
            lend_embeddings(settings, weights, split)
        stage = Stage(config, channel, share.stages_on_gpu > 1, watchdog.progress)
    watchdog.describe = stage.describe
    return stage


def _start_over(typed_peer: str | None) -> NoReturn:
    """vLLM cannot be set up twice in one process, so run the same command in its place."""
    variables = _STARTED_WITH | ({"IROH_PEER_ID": typed_peer} if typed_peer else {})
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


@contextmanager
def _open_channel(settings: Settings) -> Iterator[tuple[Channel, Watchdog]]:
    reaper = process.Reaper()

    def expect_stop(number: int) -> None:
        within_s = 2 * process.GRACE_S + (0 if settings.rank else settings.drain_timeout)
        reason = f"rank {settings.rank} was interrupted, and its device did not let it stop."
        reaper.arm(reason, within_s, 128 + number)

    with Channel(settings.link_options, reaper.arm) as channel:
        try:
            with process.hearing_signals(expect_stop), Watchdog(channel, settings, reaper) as dog:
                yield channel, dog
        except KeyboardInterrupt as interrupt:
            if drain.is_requeue(*interrupt.args):
                channel.leave(f"rank {settings.rank}'s SLURM job ended, or was requeued.")
            raise
        finally:
            reaper.stand_down()


def _prepare(
    settings: Settings, source: StageSource, drafter: Drafter, split: tuple[int, ...]
) -> tuple[StageWeights, speculation.Speculation | None]:
    if settings.layers not in (None, split):
        log.warning("using rank 0's cut %s, not this rank's %s", split, settings.layers)
    first = sum(split[: settings.rank])
    last = first + split[settings.rank] - 1
    log.info("loading layers %d to %d of %d from %s", first, last, sum(split), settings.model)
    weights = source.prepare(split)
    environment.prepare(settings.rank, split, settings.log_level)
    return weights, drafter.prepare(_is_last(settings))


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
