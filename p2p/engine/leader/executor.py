"""The vLLM executor beside the scheduler, whose workers are the stages of the ring."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, get_args

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from p2p.engine import kv_room, steps
from p2p.engine.compat import patches, reasoning
from p2p.engine.leader.calls import Calls
from p2p.engine.leader.ring import Ring
from p2p.engine.leader.traces import Traces
from p2p.errors import P2PError
from p2p.node.holding import adapters_of
from p2p.planning.meter import Meter
from p2p.planning.pacing import Pacer
from p2p.protocol import options
from p2p.protocol.messages import Method, ProtocolError, Result, Scalar, Step, Suggestion
from p2p.protocol.pool_messages import Startup
from p2p.protocol.stamps import Trip, Work
from p2p.settings import Settings
from p2p.shards import adapters

# Requests hold no media, so no stage need be asked these.
_KNOWN_ANSWERS = {
    "get_supported_tasks": ("generate",),
    "reset_mm_cache": None,
    "reset_encoder_cache": None,
}


class _OnTheRing(Future[ModelRunnerOutput]):
    """Results come back in the order of their steps, which is the order the engine asks in."""

    def __init__(self, collect: Callable[[], ModelRunnerOutput]) -> None:
        super().__init__()
        self._collect = collect

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        if not self.done():
            self.set_result(self._collect())
        return super().result()


class _Sent(NamedTuple):
    step: Step
    work: Work
    at: float
    host_s: float  # spent on scheduling it


def _work(scheduled: SchedulerOutput) -> Work:
    drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
    return Work(scheduled.total_num_scheduled_tokens, len(scheduled.num_scheduled_tokens) + drafts)


def _kv_bytes_a_token(layers: dict[str, Any]) -> float:
    return float(sum(each.spec.page_size_bytes / each.spec.block_size for each in layers.values()))


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def model_wide(config: VllmConfig, given: dict[str, Any]) -> dict[str, Scalar]:
    """The options that the stages adopt, with each default that depends on the device."""
    return {name: value for name, value in given.items() if name in options.ADOPTED} | {
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "enable_chunked_prefill": config.scheduler_config.enable_chunked_prefill,
        "enable_prefix_caching": config.cache_config.enable_prefix_caching,
        # None lets a stage that cannot have it say so, which then turns it off for all.
        "enable_extensible_kv_cache": config.cache_config.enable_extensible_kv_cache and None,
    }


class RingExecutor(Executor):
    supports_pp = True
    traces: Traces | None = None  # in a pool that audits

    def __init__(self, config: VllmConfig, ring: Ring, settings: Settings) -> None:
        patches.allow_stages_of_different_sizes()
        if ring.is_pool and config.model_config.original_max_model_len != -1:
            ring.tell(Startup((), config.model_config.max_model_len))
        self.ring, self.calls = ring, Calls(ring, config.model_config)
        self._config, self._fixed_depth = config, settings.steps_in_flight
        self.meter = Meter(ring.stages)
        self._pace_anew()
        limits = {name: int(os.environ[name]) for name in options.LIMITS if name in os.environ}
        self._adapters = adapters_of(settings)
        shared = model_wide(
            config, adapters.engine_options(self._adapters, settings.engine_options)
        )
        by_mtp = bool(config.speculative_config and config.speculative_config.method == "mtp")
        self.calls.ask("configure", (shared, config.num_speculative_tokens, limits, by_mtp))
        self._scheduled: SchedulerOutput | None = None
        self.max_in_flight = self.preemptions = self._steps_sent = 0
        self._in_flight: deque[_Sent] = deque()
        self.prompt_tokens_in_flight = self._windows = 0
        self._lap_started = time.perf_counter()
        self._answered: tuple[Trip, float] | None = None  # whose outputs the engine is reading
        self._unseen: list[tuple[Trip, float]] = []  # by the pacer
        self._kv_layers: list[dict[str, Any]] = []
        self._kv_room: dict[int, float] = {}  # by rank
        super().__init__(config)

    def _pace_anew(self) -> None:
        assert self.ring.joined is not None
        self._paced = self.ring.joined.stages
        self.pacer = Pacer(self.ring.stages, self._fixed_depth, self._config.max_concurrent_batches)
        self.pacer.token_budget = self._config.scheduler_config.max_num_batched_tokens
        self.meter.recut(self.ring.stages)

    def _init_executor(self) -> None:
        needs = {rank: s for rank, s in enumerate(self.collective_rpc("load")) if s is not None}
        if not needs:
            return
        first, sizes = max(needs.items(), key=lambda need: need[1]["block_size"])
        for rank, other in needs.items():
            # Unlike devices prefer unlike sizes, and attention can take a multiple of its own.
            if other != sizes and (
                sizes["mamba_bytes"] or sizes["block_size"] % other["block_size"]
            ):
                raise P2PError(
                    f"stages disagree on the KV block size: rank {first} has {sizes}, rank {rank} "
                    f"has {other}. On rank 0, pass --engine-arg block_size=N with a size that "
                    "suits both."
                )
        # A stage of a hybrid model that has no attention layer cannot work these out itself.
        self.collective_rpc("adopt_block_sizes", args=(sizes,))

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> Any:
        if method in _KNOWN_ANSWERS:
            answers = [_KNOWN_ANSWERS[method]]
        elif method in get_args(Method) and not kwargs and not self.ring.has_run:
            answers = self.calls.ask(method, args)
        else:
            raise P2PError(f"a ring of stages cannot run vLLM's call {method!r} now.")
        return _done(answers) if non_block else answers

    def add_lora(self, request: Any) -> bool:
        """The stages have had them since they started, and know them by name."""
        if not any(
            (each.name, str(each.store.folder)) == (request.lora_name, request.lora_path)
            for each in self._adapters
        ):
            raise P2PError(
                "a ring takes its adapters as it starts. Add this one to --lora-modules."
            )
        return True

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        self._kv_layers = super().get_kv_cache_layer_configs()
        # vLLM plans a cache for each. In a pool nothing else of the config depends on the cut.
        self._config.parallel_config.pipeline_parallel_size = len(self._kv_layers)
        return self._kv_layers

    def determine_available_memory(self) -> list[int]:
        sizes: list[int] = super().determine_available_memory()
        planned = list(map(_kv_bytes_a_token, self._kv_layers))
        present = list(map(_kv_bytes_a_token, self.calls.answers("get_kv_cache_layer_configs")))
        self._kv_room = {rank: sizes[rank] / each for rank, each in enumerate(present) if each}
        if present != planned:  # The cut has changed since vLLM asked for the layers.
            return [int(each * min(self._kv_room.values())) for each in planned]
        return sizes

    def initialize_from_config(self, caches: list[Any]) -> None:
        parallel, cache = self._config.parallel_config, self._config.cache_config
        parallel.pipeline_parallel_size = max(parallel.pipeline_parallel_size, 2)
        may_grow = self.ring.is_pool and cache.num_gpu_blocks_override is None
        blocks = kv_room.ALL_THAT_FIT if may_grow else caches[0].num_blocks
        self.calls.ask("initialize_from_config", (kv_room.for_any_cut(caches[0], blocks),))

    def finish_starting(self) -> None:
        self.calls.ask("set_reasoning", reasoning.token_ids(self._config))
        self.calls.give(self._adapters)
        self._follow_plan()
        if self.ring.is_pool:
            self.ring.tell(Startup(self.calls.frames, self._config.model_config.max_model_len))
        self.ring.announce_ready()

    def compile_or_warm_up_model(self) -> list[Any]:
        stages: list[Any] = super().compile_or_warm_up_model()
        # An extensible cache is measured only now.
        measured = {r: s.num_kv_blocks for r, s in enumerate(stages) if s.num_kv_blocks is not None}
        self._kv_room = measured or self._kv_room
        return stages

    def tightest_stage(self) -> int:
        """The rank whose KV cache holds the fewest tokens, and so limits all."""
        held = self.calls.kv_blocks
        if held and min(held.values()) < (self.vllm_config.cache_config.num_gpu_blocks or 0):
            return min(held, key=held.__getitem__)
        return min(self._kv_room, key=self._kv_room.__getitem__, default=0)

    def execute_model(self, scheduled: SchedulerOutput, non_block: bool = False) -> Future[Any]:
        if scheduled.total_num_scheduled_tokens:
            # The step leaves with its grammar mask, which the engine gives to sample_tokens.
            self._scheduled = scheduled
            return _done(None)
        if (
            scheduled.finished_req_ids
            or scheduled.preempted_req_ids
            or scheduled.new_block_ids_to_zero
            or scheduled.kv_cache_block_copies
        ):
            self._launch(scheduled, None)
        return _done(EMPTY_MODEL_RUNNER_OUTPUT)

    def sample_tokens(self, grammar: GrammarOutput | None, non_block: bool = False) -> Future[Any]:
        scheduled, self._scheduled = self._scheduled, None
        sent = self._launch(scheduled, grammar)
        self._in_flight.append(sent)
        self._windows += sent.step.is_window
        self.prompt_tokens_in_flight += sent.work.tokens - sent.work.sampled
        self.max_in_flight = max(self.max_in_flight, len(self._in_flight))
        return _OnTheRing(self._collect)

    def _launch(self, scheduled: SchedulerOutput, grammar: GrammarOutput | None) -> _Sent:
        self._steps_sent += 1
        self.preemptions += len(scheduled.preempted_req_ids or ())
        step, at = steps.to_step(self._steps_sent, scheduled, grammar), time.perf_counter()
        if self.traces:
            self.traces.leaving(step)
        self.ring.check()
        self.ring.send(0, step)
        self.meter.host_s += (host_s := self._lap())
        return _Sent(step, _work(scheduled), at, host_s)

    def _collect(self) -> ModelRunnerOutput:
        with self.waiting():
            received = self.ring.receive(Result)
        result, sent = received.message, self._in_flight.popleft()
        if result.number != sent.step.number or len(result.times) != self.ring.stages:
            raise ProtocolError(
                f"rank {received.stage} did not answer step {sent.step.number} in turn."
            )
        if self.traces:
            self.traces.back(sent.step, result)
        self._windows -= sent.step.is_window
        self.prompt_tokens_in_flight -= sent.work.tokens - sent.work.sampled
        # The way to the first stage, which may be on another machine, counts with the way back.
        back_at = received.at + result.times[0].arrived_at - sent.at
        trip = Trip(
            sent.work, result.times, back_at, received.size, result.draft_s, not result.request_ids
        )
        self.meter.add(trip)
        self._answered = trip, sent.host_s
        return steps.to_runner_output(result)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a result. The time does not count as the scheduler's work."""
        self.begin_turn()
        # The next step has left by now, so no request waits while the pacer thinks.
        for unseen in self._unseen:
            self.pacer.observe(*unseen)
        self._unseen.clear()
        self.meter.host_s += self._lap()
        yield
        self._lap()

    def wait_for_news(self, timeout_s: float) -> None:
        """Until a result or a suggestion has come."""
        ring = self.ring
        with self.waiting():
            ring.news.clear()
            if not (ring.has_message() or ring.suggestions):
                ring.news.wait(timeout_s)

    def take_suggestions(self) -> list[Suggestion]:
        """None while a result is unread, since they may follow from it."""
        waiting = self.ring.suggestions
        count = len(waiting)
        return [] if self.result_is_back else [waiting.popleft() for _ in range(count)]

    def restore(self) -> set[int]:
        """After StageLost: return when the ring is whole again, and no stage holds a request.

        Returns the stages whose workers crashed, which a lost link or a stop on purpose is not.
        """
        self._in_flight.clear()
        self._unseen.clear()
        self._scheduled = self._answered = None
        self.prompt_tokens_in_flight = self._windows = 0
        self.calls.join()
        self._follow_plan()
        self._lap()
        return self.ring.announce_ready()

    def _follow_plan(self) -> None:
        assert self.ring.joined is not None
        if self.ring.is_pool and self.ring.joined.stages != self._paced:
            self._pace_anew()
        self.pacer.forget_links(self._latency_s())

    def begin_turn(self) -> None:
        """The engine is done with the last result, and asks what to do next."""
        if self._answered is not None:
            (trip, scheduling_s), self._answered = self._answered, None
            reading_s = self._lap()
            if not self._in_flight:
                # Nothing was running, so the engine's caller may have been away for any time.
                reading_s = min(reading_s, 2 * scheduling_s)
            self.meter.host_s += reading_s
            self._unseen.append((trip, scheduling_s + reading_s))
        elif not self._in_flight:
            self._lap()
        if not self._steps_sent:
            self.pacer.expect(self._latency_s())

    def _lap(self) -> float:
        started, self._lap_started = self._lap_started, time.perf_counter()
        return self._lap_started - started

    def _latency_s(self) -> float:
        """Once round the ring, as its links report it."""
        return sum(report.rtt_s for report in self.ring.reports) / 2

    def take_draft_token_ids(self) -> None:
        """Drafts come back with each result, and the scheduler takes them from there."""

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def paced_steps(self) -> int:
        """Those in flight but for windows, which take only the room that these leave."""
        return len(self._in_flight) - self._windows

    @property
    def requests_in_flight(self) -> list[str]:
        """Those of the oldest step first."""
        return [id_ for sent in self._in_flight for id_ in sent.step.num_tokens]

    @property
    def result_is_back(self) -> bool:
        return self.ring.has_message()

    def probe_forward(self) -> None:
        self.ring.check()

    def check_health(self) -> None:
        self.ring.check()

    def shutdown(self) -> None:
        """The node ends the workers."""
