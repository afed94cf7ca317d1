"""The project's speed targets: the cases that each needs, and the figure that it must reach."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache, cached_property, partial

from benchmarks import judges
from benchmarks.rows import Group, Row
from p2p.cli.bench import systems
from p2p.cli.bench.cases import Case, Emulation, Link, System
from p2p.cli.bench.runs import Workload
from p2p.errors import P2PError
from p2p.settings import Settings

# Each is a method of `Targets`. A group's cases are interleaved, and its systems fit in 16 GB.
GROUPS = (
    ("distance", "stock", "speedup"),
    ("latency",),
    ("transformers", "prefill"),
    ("ngram", "speculation"),
    ("draft",),
    ("emulated",),
    ("bulk", "int8"),
    ("scale",),
    ("estimate",),
)
NAMES = tuple(name for group in GROUPS for name in group)

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NEAR, FAR, FAR_AND_WIDE = Link(0, 100), Link(100, 100), Link(100, 1000)
MANY, ONE = Workload(requests=256), Workload(requests=1)
EDIT, CHAT, LONG = Workload("edit", 1, 160), Workload("chat", 1, 96), Workload("long", 1, 1)
EMULATED_STEP_S = 0.012
EMULATED_TOKENS = 100


def check_names(names: Collection[str]) -> None:
    for name in names:
        if name not in NAMES:
            raise P2PError(f"{name!r} is not a target. There are: {', '.join(NAMES)}.")


class Targets:
    def __init__(self, settings: Settings, rounds: int, timeout_s: float) -> None:
        self._given, self._rounds, self._timeout_s = settings, rounds, timeout_s
        self._settings = systems.on_this_machine(settings, MANY.requests)
        self._ring = systems.ring(self._settings)
        self._alone = systems.alone(self._ring)
        self._stock = systems.stock(self._ring)
        self._near, self._far = Case(self._ring, MANY, NEAR), Case(self._ring, MANY, FAR)

    def groups(self, names: Collection[str]) -> list[Group]:
        rows = (
            [(name, row) for name in group if name in names for row in getattr(self, name)()]
            for group in GROUPS
        )
        return [group for group in rows if group]

    @cached_property
    def _ngram(self) -> System:
        return systems.ring(self._settings.model_copy(update={"speculate": "ngram"}))

    def distance(self) -> list[Row]:
        title = "256 requests, 100 ms against 0 ms"
        lockstep = replace(self._far, lockstep=True)
        return [Row(title, 0.9, judges.speed, (self._far, self._near), (lockstep,))]

    def stock(self) -> list[Row]:
        title = "256 requests, 100 ms, against stock vLLM PP"
        return [Row(title, 2, judges.speed, (self._far, Case(self._stock, MANY, FAR)))]

    def speedup(self) -> list[Row]:
        title = "256 requests, 0 ms, against one process"
        return [Row(title, 1.6, judges.speed, (self._near, Case(self._alone, MANY)))]

    def transformers(self) -> list[Row]:
        theirs = systems.transformers(self._ring)
        return [
            Row(
                f"{load.requests} requests, one process against Transformers",
                1.1,
                judges.speed,
                (Case(self._alone, load), Case(theirs, load)),
            )
            for load in (MANY.at_most(64, MANY.tokens), MANY)
        ]

    def latency(self) -> list[Row]:
        title = "One request, 100 ms: round trips added to a token"
        cases = Case(self._ring, ONE, FAR), Case(self._ring, ONE, NEAR)
        stock = Case(self._stock, ONE, FAR)
        return [Row(title, 1.08, judges.added_round_trips, cases, (stock,), at_most=True)]

    def prefill(self) -> list[Row]:
        title = "2,000-token prompt, 0 ms: first token against one process"
        cases = Case(self._ring, LONG, NEAR), Case(self._alone, LONG)
        return [Row(title, 0.7, judges.first_token, cases, at_most=True)]

    def ngram(self) -> list[Row]:
        cases = Case(self._ngram, EDIT, FAR), Case(self._ring, EDIT, FAR)
        return [Row("One code edit, 100 ms, n-gram against none", 3, judges.speculation, cases)]

    def speculation(self) -> list[Row]:
        drafted = self._settings.model_copy(update={"draft_model": self._settings.model})
        return [
            Row(
                f"256 requests, 100 ms, {how} against none",
                0.95,
                judges.speculation,
                (Case(system, MANY, FAR), self._far),
            )
            for how, system in (("n-gram", self._ngram), ("draft model", systems.ring(drafted)))
        ]

    def draft(self) -> list[Row]:
        update = {"model": LARGE_MODEL, "draft_model": self._settings.model, "layers": None}
        large = self._given.model_copy(update=update | {"max_model_len": 2048})
        on = systems.ring(systems.on_this_machine(large, 1))
        cases = tuple(
            Case(replace(system, name=f"1.7B, {system.name}"), CHAT, FAR)
            for system in (on, systems.plain(on))
        )
        title = "One chat, 1.7B drafted by 135M, 100 ms"
        return [
            Row(f"{title}, against none", 1.7, judges.speculation, cases),
            Row(f"{title}: tokens a trip", 3, judges.tokens_a_trip, cases),
        ]

    def emulated(self) -> list[Row]:
        settings = self._settings.model_copy(update={"max_num_seqs": 1024, "layers": None})
        rings = [systems.ring(settings, n, emulation=Emulation(EMULATED_STEP_S)) for n in (2, 4)]
        return [
            Row(
                f"{ring.stages} emulated GPUs, {requests:,} requests: share of the bound",
                0.85,
                judges.share_of_bound,
                (Case(ring, Workload("short", requests, EMULATED_TOKENS), FAR_AND_WIDE),),
            )
            for ring in rings
            for requests in (256, 1024)
        ]

    def bulk(self) -> list[Row]:
        title = "A link at 50 ms, 1 Gbit/s: bulk rate against TCP"
        return [Row(title, 0.7, partial(judges.bulk_rate, self._rounds))]

    def int8(self) -> list[Row]:
        found = cache(partial(judges.int8_fidelity, self._settings.model, self._timeout_s))
        size = "int8 activations: bytes against exact"
        return [
            Row(size, 0.55, lambda: ([found()["bytes_ratio"]], "against 16 bits"), at_most=True),
            Row("int8: top-1 agreement in float32, %", 99, lambda: judges.int8_agreement(found())),
        ]

    def scale(self) -> list[Row]:
        # A ring of its own, whose memory no earlier case has stretched. 256 requests run at once.
        ring = replace(self._ring, name=f"{self._ring.name}, restarted")
        few = Case(ring, MANY, NEAR)
        many = replace(few, workload=Workload("short", 10 * MANY.requests, MANY.tokens))
        title = "2,560 requests against 256"
        return [
            Row(f"{title}: {what}", 1.2, judge, (few, many), at_most=True)
            for what, judge in (
                ("rank 0's time a token", judges.growth_of_time),
                ("memory outside the KV cache", judges.growth_of_memory),
            )
        ]

    def estimate(self) -> list[Row]:
        title = "p2p estimate against the measured cases: worst error"
        cases = [Case(self._ring, load, link) for load in (MANY, ONE) for link in (NEAR, FAR)]
        needed = (*cases, Case(self._alone, MANY))
        return [Row(title, 0.25, judges.estimate_error, needed, at_most=True, looks_back=True)]
