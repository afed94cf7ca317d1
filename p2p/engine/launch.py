"""Starts what the settings ask for: one rank, or a whole pipeline on this machine."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

from p2p import logs
from p2p.machine import devices, toolchain
from p2p.node import local, process, rank
from p2p.settings import Settings

log = logging.getLogger(__name__)


def configure_logs(settings: Settings) -> None:
    if settings.stages is None:
        is_ring = settings.link_options.world_size > 1
        logs.configure(settings.log_level, settings.rank if is_ring else None)
    else:
        logs.configure(settings.log_level, 0 if settings.stages > 1 else None)


def is_follower(settings: Settings) -> bool:
    return settings.stages is None and settings.rank > 0


def follow(settings: Settings) -> None:
    _prepare_machine()
    rank.follow(settings, _take_gpu(settings))
    log.info("done")


def lead(
    build: Callable[[rank.Leader], rank.E], settings: Settings
) -> AbstractContextManager[rank.E]:
    _prepare_machine()
    if settings.stages is None:
        return rank.lead_with(build, settings, _take_gpu(settings))
    if settings.stages == 1:
        alone = settings.model_copy(update={"rank": 0, "world_size": 1})
        return rank.lead_with(build, alone, devices.Share())
    return local.lead_locally(build, settings, settings.stages)


def _prepare_machine() -> None:
    process.stop_with_uv()
    if devices.visible_gpus() and (found := toolchain.prepare()):
        for warning in found.warnings:
            log.warning("%s", warning)


def _take_gpu(settings: Settings) -> devices.Share:
    wanted = settings.engine_options.get("tensor_parallel_size")
    count = wanted if isinstance(wanted, int) else 1
    share = devices.pick(devices.visible_gpus(), settings.local_rank, count)
    share.take()
    return share
