"""The vLLM executor on rank 0, whose workers are the stages of the ring."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, get_args

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from p2p.engine import steps
from p2p.engine.leader.calls import Calls
from p2p.engine.stage.program import Stage
from p2p.errors import P2PError
from p2p.planning.meter import Meter
from p2p.planning.pacing import Pacer
from p2p.protocol.messages import ANSWERED_BY_RANK_0, Method, ProtocolError, Result
from p2p.protocol.recovery import Progress
from p2p.protocol.stamps import Trip, Work
from p2p.transport.channel import Channel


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
    number: int
    work: Work
    host_s: float  # spent on scheduling it
    request_ids: Iterable[str]


def _work(scheduled: SchedulerOutput) -> Work:
    drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
    return Work(scheduled.total_num_scheduled_tokens, len(scheduled.num_scheduled_tokens) + drafts)


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class RingExecutor(Executor):
    supports_pp = True

    def __init__(
        self,
        config: VllmConfig,
        channel: Channel,
        pacer: Pacer,
        shared_devices: Sequence[bool],
        convene: Callable[[], None] = lambda: None,
        progress: Progress | None = None,
    ) -> None:
        self.pacer = pacer
        self._channel = channel
        self.stage = Stage(config, channel, shared_devices[0], progress)
        self.calls = Calls(channel, any(shared_devices), convene)
        pacer.host_overlaps = self.stage.worker.asynchronous
        pacer.token_budget = config.scheduler_config.max_num_batched_tokens
        self.meter = Meter(channel.stages)
        self._scheduled: SchedulerOutput | None = None
        self.most_in_flight = self.preemptions = self._steps_sent = 0
        self._in_flight: deque[_Sent] = deque()
        self.prompt_tokens_in_flight = 0
        self.steps_under_way = 0  # those in flight, and the one that stage 0 is running
        self._lap_started = time.perf_counter()
        self._answered: tuple[Trip, float] | None = None  # whose outputs the engine is reading
        self._unseen: list[tuple[Trip, float]] = []  # by the pacer
        self._kv_layers: list[dict[str, Any]] = []
        self._kv_room: dict[int, float] = {}  # by rank
        super().__init__(config)

    def _init_executor(self) -> None:
        needs = {rank: s for rank, s in enumerate(self.collective_rpc("load")) if s is not None}
        if not needs:
            return
        first, sizes = next(iter(needs.items()))
        for rank, other in needs.items():
            if other != sizes:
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
        own = partial(self.stage.call, method, args)
        if method in ANSWERED_BY_RANK_0:
            answers = [own()]
        elif method in get_args(Method) and not kwargs and not self._channel.has_run:
            answers = self.calls.ask(method, args, own)
        else:
            raise P2PError(f"a ring of stages cannot run vLLM's call {method!r} now.")
        return _done(answers) if non_block else answers

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        self._kv_layers = super().get_kv_cache_layer_configs()
        return self._kv_layers

    def determine_available_memory(self) -> list[int]:
        sizes: list[int] = super().determine_available_memory()
        for rank, layers in enumerate(self._kv_layers):
            specs = [layer.spec for layer in layers.values()]
            if per_token := sum(spec.page_size_bytes / spec.block_size for spec in specs):
                self._kv_room[rank] = sizes[rank] / per_token
        return sizes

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
        self.steps_under_way += 1
        sent = self._launch(scheduled, grammar)
        self._in_flight.append(sent)
        self.prompt_tokens_in_flight += sent.work.tokens - sent.work.sampled
        self.most_in_flight = max(self.most_in_flight, len(self._in_flight))
        return _OnTheRing(self._collect)

    def _launch(self, scheduled: SchedulerOutput, grammar: GrammarOutput | None) -> _Sent:
        self._channel.check()
        self._steps_sent += 1
        self.preemptions += len(scheduled.preempted_req_ids or ())
        step = steps.to_step(self._steps_sent, scheduled, grammar)
        host_s = self._lap()
        self.meter.host_s += host_s
        self.stage.run(step, scheduled, self._lap_started)
        self._lap()
        return _Sent(self._steps_sent, _work(scheduled), host_s, scheduled.num_scheduled_tokens)

    def _collect(self) -> ModelRunnerOutput:
        with self.waiting():
            received = self._channel.receive(Result)
        result, sent = received.message, self._in_flight.popleft()
        self.steps_under_way -= 1
        if result.number != sent.number or len(result.times) != self._channel.stages:
            raise ProtocolError(
                f"rank {received.sender} did not answer step {sent.number} in turn."
            )
        self.prompt_tokens_in_flight -= sent.work.tokens - sent.work.sampled
        trip = Trip(sent.work, result.times, received.at, received.size, result.draft_s)
        self.meter.add(trip)
        self._answered = trip, sent.host_s
        return steps.to_runner_output(result)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a result. The time does not count as rank 0's work."""
        self.begin_turn()
        # The next step has left by now, so no request waits while the pacer thinks.
        for unseen in self._unseen:
            self.pacer.observe(*unseen)
        self._unseen.clear()
        self.meter.host_s += self._lap()
        yield
        self._lap()

    def restore(self) -> set[int]:
        """After StageLost: return when the ring is whole again, and no stage holds a request.

        Returns the ranks whose processes died, which a lost link or a stop on purpose is not.
        """
        loss, before = self._channel.loss, dict(self.calls.processes)
        self._in_flight.clear()
        self._unseen.clear()
        self._scheduled = self._answered = None
        self.prompt_tokens_in_flight = self.steps_under_way = 0
        self.stage.drop_requests()
        self.calls.repeat()
        self._channel.announce_ready()
        self.pacer.forget_links(self._latency_s())
        self._lap()
        if loss is not None and loss.kind == "stopped":
            return set()
        return {rank for rank, process in self.calls.processes.items() if process != before[rank]}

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
        """Once round the ring, if the links that rank 0 is not on are like the two that it is."""
        stages = self._channel.stages
        return stages * sum(self._channel.link_status(r).rtt_s for r in (1, stages - 1)) / 4

    def take_draft_token_ids(self) -> None:
        """Drafts come back with each result, and the scheduler takes them from there."""

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def requests_in_flight(self) -> list[str]:
        """Those of the oldest step first."""
        return [id_ for sent in self._in_flight for id_ in sent.request_ids]

    @property
    def is_whole(self) -> bool:
        return self._channel.loss is None

    @property
    def result_is_back(self) -> bool:
        return self._channel.has_message()

    def probe_forward(self) -> None:
        self._channel.check()

    def check_health(self) -> None:
        self._channel.check()

    def shutdown(self) -> None:
        """The engine calls this after a failure too, when the device may never answer."""
