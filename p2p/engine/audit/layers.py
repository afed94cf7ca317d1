"""Runs whole requests through a few layers, on the same vLLM worker as a stage does."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from p2p.engine import arrays, environment, steps
from p2p.engine.config import build_config
from p2p.engine.stage.worker import StageWorker
from p2p.node.holding import adapters_of, weights_of
from p2p.protocol import options
from p2p.protocol.audit_messages import Case
from p2p.protocol.messages import Assignment, Method, Setup, Step
from p2p.settings import Settings

State = dict[str, torch.Tensor]  # what passes between two layers, a row for each token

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
    settings: Settings,
    assignment: Assignment,
    setup: Setup,
    dtype: str,
    cases: Sequence[Case],
    inputs: Sequence[State],
) -> list[State]:
    """Once in a process, since vLLM cannot unload."""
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
        if any(case.adapter == adapter.name for case in cases):
            part = adapter.part(hold.layers, sum(split))
            worker.add_adapter(adapter.name, adapter.digest, adapter.config, part)

    outputs = []
    for number, (case, state) in enumerate(zip(cases, inputs, strict=True)):
        core.add_request(Request(str(number), case.tokens, SamplingParams(max_tokens=1), None))
        state = {
            k: v.to(config.model_config.dtype) if v.is_floating_point() else v
            for k, v in state.items()
        }
        chunks = list(_prefill(core.scheduler, worker, case, state))
        outputs.append({name: torch.cat([each[name] for each in chunks]) for name in chunks[0]})
    return outputs


def _prefill(scheduler: Any, worker: StageWorker, case: Case, state: State) -> Iterator[State]:
    done = 0
    while done < len(case.tokens):
        scheduled = scheduler.schedule()
        [(id_, rows)] = scheduled.num_scheduled_tokens.items()
        step = steps.to_step(0, scheduled, None)
        for new in step.new:
            new.adapter = case.adapter
        step.activations = {k: arrays.from_tensor(v[done : done + rows]) for k, v in state.items()}
        passed_on = worker.start(step, steps.to_scheduler_output(step))()
        assert isinstance(passed_on, Step)
        yield {name: arrays.to_tensor(array) for name, array in passed_on.activations.items()}
        done += rows
        sampled = [0] if done == len(case.tokens) else []
        scheduler.update_from_output(scheduled, ModelRunnerOutput([id_], [sampled]))
