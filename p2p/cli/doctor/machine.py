"""The checks that need no other rank, in order. One that fails does not stop the rest."""

from collections.abc import Iterator

from p2p.cli.doctor import network
from p2p.cli.doctor.devices import Placement, check_compilers, check_devices
from p2p.cli.doctor.disk import check_disk
from p2p.cli.doctor.findings import Finding, from_error, ok, skipped
from p2p.cli.doctor.memory import check_memory
from p2p.cli.doctor.token import check_token
from p2p.cli.doctor.versions import check_versions
from p2p.errors import P2PError
from p2p.node.weights import Weights, weigh
from p2p.settings import Settings


def check_machine(settings: Settings) -> Iterator[Finding]:
    ranks = list(range(settings.stages)) if settings.stages else [settings.rank]
    options = None if settings.stages else settings.link_options
    placed: list[Placement] = []
    weighed: dict[int, Weights] = {}
    yield from check_versions()
    yield from _guarded("devices", check_devices(settings, ranks, placed))
    yield from _guarded("compilers", check_compilers())
    yield from _guarded("token", check_token())
    yield from _guarded("model", _check_model(settings, ranks, weighed))
    for devices, sharing in placed:
        if weighed.keys() >= set(sharing):
            yield check_memory(devices, [weighed[r] for r in sharing], settings.engine_options)
    missing_bytes = sum(weights.missing_bytes for weights in weighed.values())
    yield from _guarded("disk", check_disk(settings.download_dir, missing_bytes))
    if options:
        yield from _guarded("port", network.check_port(options))
        yield from _guarded("relay", network.check_relay(options))
        if options.world_size > 1:
            yield from network.check_buffers()


def _check_model(
    settings: Settings, ranks: list[int], weighed: dict[int, Weights]
) -> Iterator[Finding]:
    if "model" not in settings.model_fields_set:
        yield skipped("model", "give --model to check it, and the memory and disk that it needs")
        return
    for rank in ranks:
        weighed[rank] = weigh(settings, rank, settings.stages or settings.world_size)
        yield ok("model", weighed[rank].description)


def _guarded(subject: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except P2PError as error:
        yield from_error(subject, error)
    except OSError as error:
        yield from_error(subject, P2PError(f"{error}. Put that right and run this again."))
