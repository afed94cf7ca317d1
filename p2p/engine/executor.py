"""The vLLM executor on rank 0, whose workers are the stages of the ring."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, cast, get_args

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from p2p.engine import steps, values
from p2p.engine.stage import Stage
from p2p.errors import P2PError
from p2p.link.channel import Channel
from p2p.ring.messages import Call, Method, ProtocolError, Reply, Result
from p2p.ring.pacing import Pacer


class _OnTheRing(Future[ModelRunnerOutput]):
    """Results come back in the order of their steps, which is the order the engine asks in."""

    def __init__(self, collect: Callable[[], ModelRunnerOutput]) -> None:
        super().__init__()
        self._collect = collect

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        if not self.done():
            self.set_result(self._collect())
        return super().result()


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class RingExecutor(Executor):
    supports_pp = True

    def __init__(
        self, config: VllmConfig, channel: Channel, pacer: Pacer, shared_devices: Sequence[bool]
    ) -> None:
        self.pacer = pacer
        self._channel = channel
        self.stage = Stage(config, channel, shared_devices[0])
        self._take_turns = any(shared_devices)
        self._scheduled: SchedulerOutput | None = None
        self.most_in_flight = self.preemptions = self._steps_sent = 0
        self._in_flight: deque[tuple[int, float]] = deque()  # each step's number and start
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
        if method not in get_args(Method) or kwargs or self._in_flight:
            raise P2PError(f"a ring of stages cannot run vLLM's call {method!r} now.")
        channel = self._channel
        call = Call(cast(Method, method), values.pack(args))
        followers = range(1, channel.stages)
        # Stages that share a GPU go one by one, or each would measure the other's memory.
        if not self._take_turns:
            for rank in followers:
                channel.send(rank, call)
        answers = {0: self.stage.worker.call(call.method, args)}
        for rank in followers:
            if self._take_turns:
                channel.send(rank, call)
            late = [rank] if self._take_turns else [r for r in followers if r not in answers]
            task = "fetch and load weights" if method == "load" else f"finish {method}"
            names = " and ".join(f"rank {r}" for r in late)
            received = channel.receive(Reply, waiting_for=f"{names} to {task}")
            answers[received.sender] = values.unpack(received.message.value)
        ordered = [answers[rank] for rank in range(channel.stages)]
        return _done(ordered) if non_block else ordered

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
        self._in_flight.append(self._launch(scheduled, grammar))
        self.most_in_flight = max(self.most_in_flight, len(self._in_flight))
        return _OnTheRing(self._collect)

    def _launch(
        self, scheduled: SchedulerOutput, grammar: GrammarOutput | None
    ) -> tuple[int, float]:
        self._channel.check()
        started = time.perf_counter()
        self._steps_sent += 1
        self.preemptions += len(scheduled.preempted_req_ids or ())
        self.stage.run(steps.to_step(self._steps_sent, scheduled, grammar), scheduled, started)
        return self._steps_sent, started

    def _collect(self) -> ModelRunnerOutput:
        received = self._channel.receive(Result)
        result = received.message
        number, started = self._in_flight.popleft()
        if result.number != number or len(result.times) != self._channel.stages:
            raise ProtocolError(f"rank {received.sender} did not answer step {number} in turn.")
        self.pacer.observe(received.at - started, result.times)
        return steps.to_runner_output(result)

    def take_draft_token_ids(self) -> None:
        """Drafts come back with each result, and the scheduler takes them from there."""

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def result_is_back(self) -> bool:
        return self._channel.has_message()

    def check_health(self) -> None:
        self._channel.check()

    def shutdown(self) -> None:
        """The engine calls this after a failure too, when the device may never answer."""
