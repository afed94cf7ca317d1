"""The project's speed targets: the cases that each needs, and the figure that it must reach."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial

from benchmarks import judges, others
from benchmarks.rows import Group, Row
from p2p.cli.bench import systems
from p2p.cli.bench.cases import Case, Emulation, Link
from p2p.cli.bench.runs import Workload
from p2p.errors import P2PError
from p2p.node.holding import find_source
from p2p.settings import Settings

# Each is a method of `Targets`. A group's cases are interleaved, and its systems fit in 16 GB.
GROUPS = (
    ("distance", "stock", "speedup"),
    ("latency", "llama.cpp"),
    ("transformers", "prefill"),
    ("ngram", "overlap", "speculation"),
    ("loss",),
    ("step",),
    ("draft",),
    ("branches",),
    ("4-bit",),
    ("adapters",),
    ("trip",),
    ("emulated",),
    ("bulk", "lossy", "loopback", "int8"),
    ("scale",),
    ("estimate",),
)
NAMES = tuple(name for group in GROUPS for name in group)
_METHODS = {"llama.cpp": "llama_cpp", "4-bit": "four_bit"}

MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NEAR, FAR, FAR_AND_WIDE = Link(0, 100), Link(100, 100), Link(100, 1000)
VERY_FAR, LOSSY = Link(300, 100), Link(100, 100, loss_percent=1)
MANY, ONE = Workload(requests=256), Workload(requests=1)
EDIT, CHAT, LONG = Workload("edit", 1, 160), Workload("chat", 1, 96), Workload("long", 1, 1)
EMULATED_STEP_S = 0.012
EMULATED_DRAFT_PASS_S = 0.002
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
        self._plain = systems.plain(self._ring)
        self._alone = systems.alone(self._ring)
        self._stock = systems.stock(self._ring)
        self._near, self._far = Case(self._ring, MANY, NEAR), Case(self._ring, MANY, FAR)

    def groups(self, names: Collection[str]) -> list[Group]:
        rows = (
            [(name, row) for name in group if name in names for row in self._rows(name)]
            for group in GROUPS
        )
        return [group for group in rows if group]

    def _rows(self, name: str) -> list[Row]:
        rows: list[Row] = getattr(self, _METHODS.get(name, name))()
        return rows

    def _drafted(self, model: str) -> Settings:
        update = {"model": model, "draft_model": self._settings.model, "layers": None}
        return systems.on_this_machine(
            self._given.model_copy(update=update | {"max_model_len": 2048}), 1
        )

    def distance(self) -> list[Row]:
        title = "256 requests, 100 ms against 0 ms"
        lockstep = replace(self._far, lockstep=True)
        return [Row(title, 0.9, judges.speed, (self._far, self._near), (lockstep,))]

    def stock(self) -> list[Row]:
        title = "256 requests, 100 ms, against stock vLLM PP"
        return [Row(title, 2.5, judges.speed, (self._far, Case(self._stock, MANY, FAR)))]

    def speedup(self) -> list[Row]:
        title = "256 requests, 0 ms, against one process"
        return [Row(title, 1.7, judges.speed, (self._near, Case(self._alone, MANY)))]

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
        cases = Case(self._plain, ONE, FAR), Case(self._plain, ONE, NEAR)
        stock = Case(self._stock, ONE, FAR)
        return [Row(title, 1.08, judges.added_round_trips, cases, (stock,), at_most=True)]

    def llama_cpp(self) -> list[Row]:
        one, two = (others.llama_cpp(self._alone, cores) for cores in (1, 2))
        many, row = Workload(requests=128), partial(Row, needs=others.fetch_llama_cpp)
        alone = Case(self._alone, ONE), Case(one, ONE)
        batched = Case(self._ring, many, NEAR), Case(two, many)
        far = Case(self._ring, CHAT, FAR), Case(two, CHAT)
        return [
            row("One request on one core, against llama.cpp", 0.8, judges.speed, alone),
            row("128 requests on two cores, against llama.cpp", 1, judges.speed, batched),
            row("One chat, 100 ms, against llama.cpp", 1, judges.against_a_far_llama_cpp, far),
        ]

    def prefill(self) -> list[Row]:
        title = "2,000-token prompt, 0 ms: first token against one process"
        cases = Case(self._ring, LONG, NEAR), Case(self._alone, LONG)
        return [Row(title, 0.7, judges.first_token, cases, at_most=True)]

    def ngram(self) -> list[Row]:
        cases = Case(self._ring, EDIT, FAR), Case(self._plain, EDIT, FAR)
        return [Row("One code edit, 100 ms, against no drafts", 3, judges.speculation, cases)]

    def overlap(self) -> list[Row]:
        asked = systems.ring(self._settings.model_copy(update={"speculate": "ngram"}))
        cases = Case(self._ring, EDIT, FAR), Case(others.before(asked), EDIT, FAR)
        title = "One code edit, 100 ms, against before with n-grams"
        return [Row(title, 1.6, judges.speculation, cases, needs=others.fetch_before)]

    def speculation(self) -> list[Row]:
        return [
            Row(
                f"{what}, {link.rtt_ms:g} ms, against no drafts",
                0.97,
                judges.speculation,
                (Case(self._ring, load, link), Case(self._plain, load, link)),
            )
            for link in (FAR, NEAR)
            for what, load in (("One chat", CHAT), ("256 requests", MANY))
        ]

    def loss(self) -> list[Row]:
        some, long = Workload(requests=64), Workload(requests=1, tokens=200)
        both = Case(self._ring, some, LOSSY), Case(others.before(self._ring), some, LOSSY)
        # A ring of its own for each link, since a link remembers its losses.
        lossy = replace(self._plain)
        tails = Case(lossy, long, LOSSY), Case(self._plain, long, FAR)
        batch = "64 requests, 100 ms, 1% loss, against before"
        tail = "One request, 100 ms: p99 time a token at 1% loss against none"
        return [
            Row(batch, 1.2, judges.speed, both, needs=others.fetch_before),
            Row(tail, 1.3, judges.slowest_tokens, tails, at_most=True),
        ]

    def step(self) -> list[Row]:
        layers = find_source(self._settings, 0).num_layers
        update = {"layers": (1, layers - 1), "speculate": "off"}
        ring = systems.ring(self._settings.model_copy(update=update))
        ring = replace(ring, name=f"{ring.name}, one layer first")
        cases = Case(ring, ONE, NEAR), Case(others.before(ring), ONE, NEAR)
        title = "A step on a stage of one layer, against before"
        return [
            Row(title, 0.4, judges.first_stages_step, cases, (), True, needs=others.fetch_before)
        ]

    def draft(self) -> list[Row]:
        on = systems.ring(self._drafted(LARGE_MODEL))
        cases = tuple(
            Case(replace(system, name=f"1.7B, {system.name}"), CHAT, FAR)
            for system in (on, systems.plain(on))
        )
        title = "One chat, 1.7B drafted by 135M, 100 ms, against no drafts"
        return [Row(title, 1.7, judges.speculation, cases)]

    def branches(self) -> list[Row]:
        ring = systems.ring(self._drafted(MEDIUM_MODEL))
        ring = replace(ring, name=f"360M, {ring.name}")
        cases = Case(ring, CHAT, VERY_FAR), Case(others.before(ring), CHAT, VERY_FAR)
        title = "One chat, 360M drafted by 135M, 300 ms, against before"
        return [Row(title, 1.3, judges.speculation, cases, needs=others.fetch_before)]

    def four_bit(self) -> list[Row]:
        update = {"model": LARGE_MODEL, "layers": None, "max_model_len": 2048}
        whole = systems.on_this_machine(self._given.model_copy(update=update), 1)
        packed = whole.model_copy(update={"model": others.derived("four-bit", whole.model)})
        wide = replace(self._alone, name="1.7B, one process", settings=whole)
        narrow = replace(wide, name="1.7B in 4 bits, one process", settings=packed)
        ring = replace(self._ring, name="1.7B in 4 bits, ring of 2", settings=packed)
        one, two = (others.llama_cpp(wide, cores, "Q4_0") for cores in (1, 2))
        ours, many = Case(narrow, ONE), Workload(requests=64)
        batched, row = Case(ring, many, NEAR), partial(Row, needs=others.fetch_llama_cpp)
        make = partial(others.derive, "four-bit", whole.model)
        memory = partial(judges.weights_memory, packed.model, whole.model)
        return [
            Row(
                "1.7B in 4 bits: one request, against bfloat16",
                2,
                judges.speed,
                (ours, Case(wide, ONE)),
            ),
            Row("The same: its weights' memory", 0.4, memory, at_most=True, needs=make),
            row("The same, against llama.cpp's Q4_0", 0.8, judges.speed, (ours, Case(one, ONE))),
            row(
                "64 requests on two cores, against Q4_0",
                1,
                judges.speed,
                (batched, Case(two, many)),
            ),
        ]

    def adapters(self) -> list[Row]:
        model, load = self._settings.model, Workload(requests=64)
        named = [f"{seed}={others.derived('adapter', model, seed)}" for seed in "1234"]
        ring = systems.ring(self._settings.model_copy(update={"lora_modules": named}))
        ring = replace(ring, name=f"{ring.name}, four adapters")
        cases = Case(ring, load, NEAR), Case(self._ring, load, NEAR)

        def make() -> None:
            for seed in "1234":
                others.derive("adapter", model, seed)

        return [
            Row(
                "Four adapters over 64 requests, against none", 0.7, judges.speed, cases, needs=make
            )
        ]

    def trip(self) -> list[Row]:
        settings, file = self._drafted(LARGE_MODEL), others.CACHE / "chats.json"

        def record() -> None:
            models = settings.model, self._settings.model
            if not file.exists():
                others.run(*others.PYTHON, "benchmarks.recording", *models, str(CHAT.tokens), file)

        emulation = Emulation(
            EMULATED_STEP_S, recording=str(file), draft_pass_s=EMULATED_DRAFT_PASS_S
        )
        on = systems.ring(settings, emulation=emulation)
        cases = tuple(Case(system, CHAT, FAR_AND_WIDE) for system in (on, systems.plain(on)))
        title = "One chat on 2 emulated GPUs, 1.7B drafted by 135M, 100 ms: tokens a trip"
        return [Row(title, 4.5, partial(judges.tokens_a_trip, file), cases, needs=record)]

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

    def lossy(self) -> list[Row]:
        title = "A link at 100 ms, 0.1% loss, 100 Mbit/s: share of the line"
        full = "The same at 20 Mbit/s, which it fills: the share left to a TCP connection"
        return [
            Row(title, 0.7, partial(judges.lossy_rate, self._rounds)),
            Row(full, 0.1, partial(judges.share_left_to_tcp, self._rounds)),
        ]

    def loopback(self) -> list[Row]:
        title = "A link with no delay or cap, against before"
        return [
            Row(title, 2, partial(judges.loopback_rate, self._rounds), needs=others.fetch_before)
        ]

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
        loads = (self._ring, MANY), (self._plain, ONE)
        cases = [Case(ring, load, link) for ring, load in loads for link in (NEAR, FAR)]
        needed = (*cases, Case(self._alone, MANY))
        return [Row(title, 0.25, judges.estimate_error, needed, at_most=True, looks_back=True)]
