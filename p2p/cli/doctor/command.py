"""`p2p doctor`: check this machine and, run on every rank, the ring."""

import argparse
from collections.abc import Iterable

from p2p import logs
from p2p.cli import flags
from p2p.cli.doctor.findings import Finding, skipped
from p2p.cli.doctor.machine import check_machine
from p2p.cli.doctor.ring import check_ring
from p2p.errors import P2PError

JOIN_TIMEOUT_S = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Give the settings that the stage will run with. No weights are downloaded or loaded. "
        f"Here --join-timeout is {JOIN_TIMEOUT_S} unless given."
    )
    parser.add_argument("--no-ring", action="store_true", help="do not wait for the other ranks")
    flags.add_ring_flags(parser)
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    settings = flags.settings_from(args)
    logs.configure(settings.log_level)
    if "join_timeout" not in settings.model_fields_set:
        settings = settings.model_copy(update={"join_timeout": JOIN_TIMEOUT_S})
    failures = _show(check_machine(settings))
    if args.no_ring or settings.stages or settings.world_size == 1:
        _show([skipped("ring", "to check it, run this on every rank with RANK and WORLD_SIZE")])
    else:
        failures += _show(check_ring(settings.link_options, failures))
    if failures:
        raise P2PError(f"{failures} of the checks failed. Each has its fix above.")


def _show(findings: Iterable[Finding]) -> int:
    """Returns how many are failures."""
    failures = 0
    for finding in findings:
        print(finding, flush=True)
        failures += finding.level == "FAILED"
    return failures
