"""Audits and the leader's ends against their targets: python -m benchmarks.audits [PART ...]"""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx2

from benchmarks.pools import Pool, pool
from benchmarks.soak import URL, wait
from p2p.cli.bench import prompts
from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.errors import P2PError
from p2p.protocol.status import AuditCounts
from p2p.shards.files import GIB

_NAME = "HuggingFaceTB/SmolLM2-360M"
_SHORT, _LONG = 512, 8192  # as --max-model-len. The second leaves KV cache for many requests
_PROMPTS = prompts.short(prompts.MAX_REQUESTS)


class Model(NamedTuple):
    name: str
    folder: Path
    other: Path  # fine-tune
    layers: int
    layer_bytes: float  # with KV cache for a short request
    token_bytes: int  # of one layer's KV cache
    end_bytes: float
    own: int  # layers that leave the leader's core, and not the member's, the busier one

    def room(self, layers: int, ends: int = 0, length: int = _SHORT) -> float:
        each = self.layer_bytes + (length - _SHORT) * self.token_bytes
        return (layers * each + ends * self.end_bytes) / GIB


def _show(title: str, text: str) -> None:
    print(f"| {title} | {text} |", flush=True)


@contextmanager
def _leading(
    model: Model, *flags: str, own: int = 2, length: int = _SHORT, core: int | None = None
) -> Iterator[Pool]:
    with pool(rtt_s=0, bits_per_s=1e9) as group:
        words = ["serve", model.folder, "--no-share-text", f"--max-model-len={length}", *flags]
        program = ["benchmarks.eager" if core is None else "p2p"]
        group.lead(*words, "--memory", model.room(own, 2, length), core=core, program=program)
        yield group


def _ready(group: Pool, *members: str) -> None:
    wait(lambda: group.cut().keys() == {"lead", *members}, "the members' layers")
    group.leader.said("serving on")


def _ask(numbers: Sequence[int], at_once: int, tokens: int = 16, timeout_s: float = 600) -> None:
    def ask(number: int) -> None:
        body = {"prompt": _PROMPTS[number % len(_PROMPTS)], "max_tokens": tokens, "seed": number}
        named = {"X-Request-Id": f"r{number}"}
        client.post(
            f"{URL}/v1/completions", json=body | {"ignore_eos": True}, headers=named
        ).raise_for_status()

    limits = httpx2.Limits(max_connections=None)
    with (
        httpx2.Client(timeout=timeout_s, trust_env=False, limits=limits) as client,
        ThreadPoolExecutor(at_once) as threads,
    ):
        list(threads.map(ask, numbers))


def _counts(group: Pool, name: str) -> AuditCounts:
    if problem := group.status().audit_problem:
        raise P2PError(problem)
    if (member := group.member(name)) is None:
        raise P2PError(f"{name} was removed.")
    return member.audits


def _failures(group: Pool, name: str) -> list[tuple[int, str]]:
    found = (
        re.search(rf"{name} failed .*-r(\d+)-0: (.*?)\.", line) for _, line in group.leader.lines
    )
    return [(int(each[1]), each[2]) for each in found if each]


def cheats(model: Model, _: argparse.Namespace) -> None:
    """One member holds all but the two ends, in which a single layer counts least."""
    numbers = itertools.count(0, 2)
    with _leading(model, "--audit-rate=1") as group:
        for how in (
            f"skip={model.layers // 2}",
            "four_bits",
            f"other_model={model.other}",
            "stale",
        ):
            name = group.join(model.room(model.layers), program=["benchmarks.cheat", how])
            _ready(group, name)
            _ask([first := next(numbers), first + 1], 1)
            wait(lambda: not (m := group.member(name)) or m.audits.passed, "a verdict")  # noqa: B023
            failed = _failures(group, name)
            caught = (
                f"at its first audit: {failed[0][1]}"
                if failed and failed[0][0] == first
                else "MISSED"
            )
            _show(
                f"{model.name}: {how.partition('=')[0]}",
                f"{caught}; removed: {not group.member(name)}",
            )
            group.members[name].popen.kill()


def sampling(model: Model, args: argparse.Namespace) -> None:
    """Members that cheat on a tenth of the requests, of which half are checked."""
    lasted, sent = [], 0
    with _leading(model, "--audit-rate=0.5") as group:
        for _trial in range(args.trials):
            name, first = (
                group.join(model.room(model.layers), program=["benchmarks.cheat", "one_in=10"]),
                sent,
            )
            _ready(group, name)
            while group.member(name):
                with suppress(httpx2.HTTPError):  # The ring has just lost its cheat.
                    _ask(range(sent, sent := sent + 1), 1, 8, timeout_s=5)
            lasted.append(_failures(group, name)[0][0] + 1 - first)
    error = statistics.stdev(lasted) / len(lasted) ** 0.5
    text = f"{statistics.mean(lasted):.1f} ± {error:.1f}, and 20 predicted; all removed: {lasted}"
    _show(f"{model.name}: requests until a cheat on a tenth fails", text)


def honest(model: Model, args: argparse.Namespace) -> None:
    """Under loads from one request to 64. One member has two threads, and one rounds otherwise."""
    total, errors = AuditCounts(), []
    for number, activations in enumerate(("exact", "int8")):
        with _leading(model, "--audit-rate=1", f"--activations={activations}") as group:
            half, rounds = model.room(model.layers // 2), ["benchmarks.cheat", "other_rounding"]
            names = [group.join(half, threads=2), group.join(half, program=rounds)]
            _ready(group, *names)
            first = sent = number * args.audits // 4
            for at_once in itertools.cycle((1, 7, 64, 24)):
                if sent == (stop := min(sent + 2 * at_once, first + args.audits // 4)):
                    break
                _ask(range(sent, sent := stop), at_once)
            judged = 0
            while judged < sent - first:
                time.sleep(1)
                latest = [_counts(group, name) for name in names]
                errors += [each.error for each in latest if each.error is not None]
                # A member's failure spares those after it.
                judged = min(each.passed for each in latest) + sum(each.failed for each in latest)
            for counts in (_counts(group, name) for name in names):
                total.passed, total.failed = (
                    total.passed + counts.passed,
                    total.failed + counts.failed,
                )
    text = f"{total.passed} passed, {total.failed} failed; errors of {min(errors)} to {max(errors)}"
    _show(f"{model.name}: honest members", text)


def _compare(title: str, rounds: int, rate: Callable[[bool], float]) -> None:
    """Each goes first in turn, so that drift falls on both."""
    pairs = [{is_it: rate(is_it) for is_it in (n % 2 == 0, n % 2 == 1)} for n in range(rounds)]
    ratios = [pair[True] / pair[False] for pair in pairs]
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    _show(title, f"{spread}: {[(round(pair[True], 1), round(pair[False], 1)) for pair in pairs]}")


def throughput(model: Model, args: argparse.Namespace) -> None:
    """The leader and its auditor share a core, and a member has the other. Only one cut fits."""
    done = []

    def rate(is_audited: bool) -> float:
        flags = [] if is_audited else ["--audit-rate=0"]
        with _leading(model, *flags, own=model.own, length=_LONG, core=0) as group:
            name = group.join(model.room(model.layers - model.own, 0, _LONG), core=1)
            _ready(group, name)
            _ask(range(32), 32, 4)
            started = time.monotonic()
            _ask(range(32, 32 + args.requests), 64, 32)
            done.extend([_counts(group, name).passed] * is_audited)
            return float(32 * args.requests / (time.monotonic() - started))

    _compare(f"{model.name}: tokens/s over no audits", args.rounds, rate)
    _show(f"{model.name}: audits that ended meanwhile", str(done))


def ends(model: Model, args: argparse.Namespace) -> None:
    """The leader and one member, on a core each at 100 ms. Neither could hold all the layers."""

    def rate(requests: int, tokens: int, keeps_ends: bool) -> float:
        with pool(rtt_s=0.1, bits_per_s=1e8) as group:
            run = [*group.generating(model.folder, requests, tokens), "--speculate=off"]
            run += [f"--max-model-len={_LONG}", *["--no-share-text"] * keeps_ends]
            own = model.room(most := model.layers * 3 // 4, 2, _LONG)
            group.lead(*run, "--memory", own, "--output-file", group.folder / "out", core=0)
            group.join(model.room(most, 1, _LONG), "--download-dir", args.cache, core=1)
            return group.leader.rate()

    for requests, tokens in ((1, 96), (256, 32)):
        title = f"{model.name}: both ends at the leader, over a plain ring: {requests}"
        _compare(title, args.rounds, partial(rate, requests, tokens))


PARTS = {each.__name__: each for each in (cheats, sampling, honest, throughput, ends)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *PARTS], metavar="|".join(PARTS))
    parser.add_argument("--models", nargs="+", choices=["360M", "experts"])
    parser.add_argument("--audits", type=int, default=1000, help="of honest members")
    parser.add_argument("--trials", type=int, default=12, help="of `sampling`")
    parser.add_argument("--requests", type=int, default=400, help="of `throughput`")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    try:
        tuned, base = fetch_model(f"{_NAME}-Instruct"), fetch_model(_NAME)
        isolate()
        with tempfile.TemporaryDirectory(prefix="p2p-bench-") as scratch:
            args.cache = Path(scratch, "cache")  # so that a round need not wait for its weights
            made = [Path(scratch, name) for name in "01"]
            for folder in made:
                derive = [sys.executable, "-m", "benchmarks.derived", "experts"]
                subprocess.run([*derive, str(tuned), str(folder), folder.name], check=True)
            models = [
                Model("360M", tuned, base, 32, 20.5e6, 1280, 108e6, 14),
                Model("experts", made[0], made[1], 8, 3.95e6, 256, 26.5e6, 2),
            ]
            for part, model in itertools.product(args.parts or PARTS, models):
                if model.name in (args.models or [model.name]):
                    PARTS[part](model, args)
    except P2PError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
