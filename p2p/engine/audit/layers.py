"""Runs whole requests through a few layers, on the same vLLM worker as a stage does."""

import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import msgspec
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from p2p.engine import arrays, environment, steps
from p2p.engine.audit import states
from p2p.engine.audit.states import State
from p2p.engine.compat.routers import Nudges
from p2p.engine.config import build_config
from p2p.engine.failures import explained
from p2p.engine.stage.worker import StageWorker
from p2p.errors import P2PError
from p2p.node.holding import adapters_of, weights_of
from p2p.node.process import Child
from p2p.protocol import options
from p2p.protocol.messages import Array, Assignment, Method, Setup, Step
from p2p.settings import Settings

_Said = list[dict[str, Array]] | str  # or why not

# These have no bearing on what the layers compute, or none that a CPU can follow.
_LEFT_OUT = ("block_size", "mamba_block_size", "prefix_match_unit", "kv_cache_dtype")
_OWN = {
    "max_num_seqs": 1,
    "max_num_batched_tokens": 1024,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": False,
    "enable_extensible_kv_cache": False,
    "skip_tokenizer_init": True,
}


@dataclass
class Job:
    tokens: list[int]
    adapter: str | None
    state: State  # that it comes with
    seeds: torch.Tensor = field(default_factory=lambda: torch.zeros(0))  # see Nudges


class _OneWorker(Executor):
    supports_pp = True

    def __init__(self, worker: StageWorker) -> None:
        self._worker = worker
        super().__init__(worker.config)

    def _init_executor(self) -> None:
        self._worker.load()
        self.vllm_config.parallel_config.pipeline_parallel_size = 1  # vLLM plans a cache for each

    def collective_rpc(self, method: Any, timeout: Any = None, args: Any = (), **_: Any) -> Any:
        if method == "initialize_from_config":
            self.vllm_config.parallel_config.pipeline_parallel_size = self._worker.stages
            args = (args[0] * self._worker.stages,)
        return [self._worker.call(method, args) if method in get_args(Method) else None]

    def determine_available_memory(self) -> list[int]:
        """For one request, however its layers are grouped. Only what is written takes memory."""
        layers, config = self.get_kv_cache_layer_configs()[0].values(), self.vllm_config
        each = (x.max_memory_usage_bytes(config) + 2 * x.spec.page_size_bytes for x in layers)
        return [2 * len(layers) * max(each)]

    def check_health(self) -> None:
        """The worker is this process."""


def run(
    settings: Settings, assignment: Assignment, setup: Setup, dtype: str, jobs: list[Job]
) -> list[Job]:
    """The jobs as they leave these layers. It takes a fork, since vLLM cannot unload."""
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def main() -> None:
        said: _Said
        try:
            with explained(0, "computing layers"):
                outputs = _load_and_run(settings, assignment, setup, dtype, jobs)
                said = [{k: arrays.from_tensor(v) for k, v in each.items()} for each in outputs]
        except P2PError as error:
            said = str(error)
        theirs.send_bytes(msgspec.msgpack.encode(said))

    # It stays in this session, whose share of the CPU is the least.
    with ours, Child.fork("the auditor", main, [theirs.fileno()], terminal=True) as child:
        theirs.close()
        try:
            heard = msgspec.msgpack.decode(ours.recv_bytes(), type=_Said)
        except EOFError:
            heard = child.stop(grace_s=1)
    if isinstance(heard, str):
        raise P2PError(heard)
    return [replace(job, state=_state(each)) for job, each in zip(jobs, heard, strict=True)]


def _state(activations: dict[str, Array]) -> State:
    return {name: arrays.to_tensor(array) for name, array in activations.items()}


def _load_and_run(
    settings: Settings, assignment: Assignment, setup: Setup, dtype: str, jobs: list[Job]
) -> Iterator[State]:
    hold, split = assignment.hold, assignment.split
    assert hold is not None
    rank = int(hold.start > 0)
    environment.prepare(rank, split, settings.log_level)
    own = {k: v for k, v in settings.engine_options.items() if k in options.MATCHED}
    own["trust_remote_code"] = bool(settings.trust_remote_code)
    given = {k: v for k, v in options.adopt(own, setup.options).items() if k not in _LEFT_OUT}
    config = build_config(weights_of(assignment), len(split), given | _OWN | {"dtype": dtype})
    config.scheduler_config.scheduler_cls = None
    meeting = f"file:///proc/self/fd/{os.memfd_create('p2p-meeting')}"
    worker = StageWorker(config, rank, meeting, False, 0)
    core = EngineCore(config, lambda _: _OneWorker(worker), False)
    for adapter in adapters_of(settings):
        if any(job.adapter == adapter.name for job in jobs):
            part = adapter.part(hold.layers, sum(split))
            worker.add_adapter(adapter.name, adapter.digest, adapter.config, part)

    nudges = Nudges(hold.start)
    for number, job in enumerate(jobs):
        core.add_request(Request(str(number), job.tokens, SamplingParams(max_tokens=1), None))
        job.state = states.cast(job.state, config.model_config.dtype)
        yield states.joined(*_prefill(core.scheduler, worker, nudges, job))


def _prefill(scheduler: Any, worker: StageWorker, nudges: Nudges, job: Job) -> Iterator[State]:
    done = 0
    while done < len(job.tokens):
        scheduled = scheduler.schedule()
        [(id_, count)] = scheduled.num_scheduled_tokens.items()
        step, rows = steps.to_step(0, scheduled, None), slice(done, done := done + count)
        for new in step.new:
            new.adapter = job.adapter
        step.activations = {k: arrays.from_tensor(v[rows]) for k, v in job.state.items()}
        nudges.before_step(job.seeds[rows])
        passed_on = worker.start(step, steps.to_scheduler_output(step))()
        assert isinstance(passed_on, Step)
        yield _state(passed_on.activations)
        sampled = [0] if done == len(job.tokens) else []
        scheduler.update_from_output(scheduled, ModelRunnerOutput([id_], [sampled]))
