"""Meets the other ranks as a stage would, and judges what the survey found."""

import time
from collections.abc import Iterator
from dataclasses import replace

from p2p.cli.doctor.findings import Finding, failed, from_error, ok, warning
from p2p.cli.doctor.survey import Entry, Machine, Measured, Survey
from p2p.cli.doctor.versions import installed
from p2p.errors import P2PError
from p2p.transport.options import LinkOptions

LINGER_S = 5


def check_ring(options: LinkOptions, failures: int) -> Iterator[Finding]:
    """`failures` counts this machine's own, which the other ranks report too."""
    # Neither a running pipeline nor its records may take a doctor for one of their stages.
    folder = options.rendezvous / "doctor" if options.rendezvous else None
    options = replace(options, purpose="doctor", rendezvous=folder)
    machine = Machine(str(installed("p2p-vllm"))[:40], str(installed("vllm"))[:40], failures)
    started = time.monotonic()
    with Survey(options) as survey:
        try:
            survey.join()
            entries = survey.run(machine)
        except P2PError as error:
            finding = from_error("ring", error)
            if "gave up after" not in finding.text:
                yield finding
                return
            yield replace(finding, fix=_ways_through(options))
            # Ranks that started a moment later must not find this one gone, and blame it.
            time.sleep(min(LINGER_S, (time.monotonic() - started) / 4))
            return
    yield ok("ring", f"all {options.world_size} ranks are reachable")
    yield from judge(entries, options.rank)


def judge(entries: list[Entry], own_rank: int) -> Iterator[Finding]:
    for rank, entry in enumerate(entries):
        yield from (_link(rank, link) for link in entry.links)
    for rank, entry in enumerate(entries):
        first, other = entries[0].machine, entry.machine
        for name, report, ours, theirs in (
            ("vllm", failed, first.vllm_version, other.vllm_version),
            ("p2p-vllm", warning, first.p2p_version, other.p2p_version),
        ):
            if ours != theirs:
                text = f"rank 0 has {name} {ours}, and rank {rank} has {theirs}"
                yield report("versions", text, "Install the same p2p-vllm on every rank.")
        if other.failures and rank != own_rank:
            text = f"{other.failures} of its machine's checks failed"
            yield failed(f"rank {rank}", text, "Follow the fixes that it printed.")


def _link(rank: int, link: Measured) -> Finding:
    path = "direct" if link.direct else "relayed"
    text = f"rank {rank} to rank {link.target}: {path}, round trip {link.rtt_s * 1e3:.1f} ms"
    if link.bytes_per_s is None:
        return ok("link", text)
    mbit = link.bytes_per_s * 8 / 1e6
    text += f", {mbit:,.{0 if mbit >= 100 else 1}f} Mbit/s"
    if link.direct:
        return ok("link", text)
    fix = "This works. For a direct path, set IROH_PORT and let UDP through to it on either host."
    return warning("link", text, fix)


def _ways_through(options: LinkOptions) -> str:
    if options.relay_mode == "off":
        way = (
            "If all run, UDP is blocked or the address is wrong: open IROH_PORT, or name a relay "
            "in IROH_RELAY"
        )
    elif options.relay_mode == "default":
        way = "If all run, check the ids with `p2p id`, and each rank's relay line"
    else:
        way = "If all run, check the ids with `p2p id`, and that all are connected to one relay"
    return (
        f"Start p2p doctor on every rank within {options.join_timeout_s:g} s (--join-timeout). "
        f"{way}. See docs/network.md."
    )
