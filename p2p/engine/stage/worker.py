"""One stage's vLLM worker: starting it, and running a step on it."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.worker_base import CompilationTimes, WorkerWrapperBase

from p2p.engine import steps
from p2p.engine.compat import patches, reasoning, verify
from p2p.engine.compat.adapters import Adapters
from p2p.engine.compat.sampled import RingPPHandler, anchor
from p2p.engine.compat.worker import has_attention, use_transport
from p2p.engine.speculation.branches import Branches
from p2p.engine.speculation.drafter import Drafter
from p2p.engine.stage.handoff import HostCopy, RingTransport, SharedTransport
from p2p.machine.priority import only_when_idle
from p2p.protocol.messages import Method, Result, Step

_BLOCK_SIZES = ("block_size", "mamba_block_size")


class StageWorker:
    """A stock worker, of whichever class the platform chose, that holds one stage's layers."""

    def __init__(
        self, config: VllmConfig, rank: int, meeting: str, shares_device: bool, index: int
    ) -> None:
        """Of a stage's workers it is number `index`. They find each other at `meeting`."""
        self.config = config
        self.rank = rank
        self._meeting = meeting
        self._index = index
        self.stages: int = config.parallel_config.pipeline_parallel_size
        # Whether the device still works on a step after it was launched.
        self.asynchronous: bool = config.device_config.device_type != "cpu"
        self._shares_device = shares_device
        self._free_after_turn = 0
        self._drafter: Drafter | None = None
        self.branches: Branches | None = None
        self._adapters = Adapters()
        if config.parallel_config.tensor_parallel_size == 1:
            self.transport = RingTransport(self.asynchronous)
        else:
            self.transport = SharedTransport(self.asynchronous, meets_ring=index == 0)
        self._wrapper = WorkerWrapperBase(rpc_rank=0, global_rank=rank)

    @property
    def runner(self) -> Any:
        return self._wrapper.model_runner

    def call(self, method: Method, args: tuple[Any, ...]) -> Any:
        """Answer a start-up call: with a method of this class if it has one, else the worker's."""
        if self._shares_device and method != "load":
            # vLLM counts all that left the device since it started as its own use.
            self._wrapper.init_snapshot.free_memory -= self._free_after_turn - self._free_memory()
        answer = (getattr(self, method, None) or getattr(self._wrapper, method))(*args)
        if self._shares_device:
            self._free_after_turn = self._free_memory()
        return answer

    def _free_memory(self) -> int:
        return int(MemorySnapshot(device=self._wrapper.device).free_memory)

    def load(self) -> dict[str, int | None] | None:
        """Load the weights. Returns the block sizes that this stage's attention layers need."""
        patches.make_worker_a_stage(self.rank, self.stages)
        arguments = {
            "vllm_config": self.config,
            "local_rank": self._index,
            "rank": self._index,
            "distributed_init_method": self._meeting,
            "is_driver_worker": self._index == 0,
            "shared_worker_lock": multiprocessing.Lock(),
        }
        self._wrapper.init_worker([arguments])
        # A stage is a world of its own, but layer ranges and compile caches follow this rank.
        parallel = self.config.parallel_config
        parallel.rank = self.rank * parallel.tensor_parallel_size + self._index
        use_transport(self._wrapper.worker, self.transport)
        self._wrapper.init_device()
        if parallel.tensor_parallel_size == 1:
            # A dozen of these poll for peers that a lone worker lacks, and take 2% of its core.
            only_when_idle("gloo_tcp_loop")
        self._wrapper.load_model()
        self.transport.attach(self.runner)
        # A pool's only stage has no handler of vLLM's, and must still be given its drafts.
        self._handler = self.runner.pp_handler or RingPPHandler(
            0, self.config.num_speculative_tokens, self.runner.device
        )

        current_platform.update_block_size_for_backend(self.config)
        if not has_attention(self.config):
            return None
        cache = self.config.cache_config
        # For each head, since a page holds only this worker's.
        padded = cache.mamba_page_size_padded and cache.mamba_page_size_padded // self._kv_heads()
        return {name: getattr(cache, name) for name in _BLOCK_SIZES} | {"mamba_bytes": padded}

    def adopt_block_sizes(self, sizes: dict[str, int | None]) -> None:
        cache, padded = self.config.cache_config, sizes["mamba_bytes"]
        for name in _BLOCK_SIZES:
            setattr(cache, name, sizes[name])
        cache.mamba_page_size_padded = padded and padded * self._kv_heads()

    def _kv_heads(self) -> int:
        return int(self.config.model_config.get_num_kv_heads(self.config.parallel_config))

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        layers: dict[str, Any] = self._wrapper.get_kv_cache_layer_configs()
        state = self.runner.model_state
        if isinstance(state, MambaHybridModelState) and not any(
            isinstance(layer.spec, MambaSpec) for layer in layers.values()
        ):
            # vLLM would insist on recurrent states to move between the prefix cache's blocks.
            state.prefix_caching = False
        return layers

    def extensible_kv_cache_unsupported_reason(self) -> str | None:
        if not self.config.cache_config.enable_extensible_kv_cache:
            return f"rank {self.rank} runs without it"
        if not self._wrapper.get_kv_cache_layer_configs():
            return f"rank {self.rank} has no KV cache"
        reason: str | None = self._wrapper.extensible_kv_cache_unsupported_reason()
        return reason

    def disable_extensible_kv_cache(self) -> None:
        if self.config.cache_config.enable_extensible_kv_cache:
            self._wrapper.disable_extensible_kv_cache()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self._handler.warm_up()
        if self.config.speculative_config is not None:
            patches.warm_up_on_few_drafts(self.config)
        if self.runner.speculator is not None:
            verify.verify_by_sampling()
            verify.draft_with_the_models_noise(self.runner.speculator)
        self.transport.warming_up = True
        times = self._wrapper.compile_or_warm_up_model()
        self.transport.warming_up = False
        if self.runner.speculator is not None:
            self._drafter = Drafter(self.runner, self.asynchronous)
            if self.config.parallel_config.tensor_parallel_size == 1:  # Siblings only run steps.
                self.branches = Branches(self._drafter.model)
        return times

    def set_reasoning(self, *token_ids: list[int]) -> None:
        if (sampler := getattr(self.runner, "sampler", None)) is not None:
            reasoning.adopt(sampler, *token_ids)

    def use_adapters(self, digests: dict[str, str]) -> list[str]:
        return self._adapters.keep(self._wrapper, digests)

    def add_adapter(self, name: str, digest: str, config: str, tensors: bytes) -> None:
        self._adapters.add(self._wrapper, name, digest, config, tensors)

    def start(self, step: Step, scheduled: SchedulerOutput) -> Callable[[], Step | Result | None]:
        """Launch a step. The function returned waits for the device, and gives what to send on."""
        is_last = self.rank == self.stages - 1
        for request, new in zip(step.new, scheduled.scheduled_new_reqs, strict=True):
            new.lora_request = self._adapters.named(request.adapter)
        self._handler.put(step.sampled, step.drafts, self.runner.req_states)
        if step.anchors:
            anchor(self.runner, step.anchors, step.drafts)
        if not step.num_tokens:
            self._wrapper.execute_model(scheduled)
            return lambda: None if is_last else step

        if self.rank > 0:
            self.transport.put(step.activations, scheduled.total_num_scheduled_tokens)
        self._wrapper.execute_model(scheduled)
        if is_last:
            grammar = step.grammar and steps.to_grammar_output(step.grammar)
            if self._drafter is None:
                return partial(_result, step, self._wrapper.sample_tokens(grammar), None)
            self._drafter.begin(step)
            return partial(
                _result, step, self._wrapper.sample_tokens(grammar), self._drafter.take()
            )
        self._wrapper.sample_tokens(None)
        return partial(_with_activations, step, self.transport.output)


def _result(step: Step, sampled: Any, add_drafts: Callable[[Result], None] | None) -> Result:
    result = steps.to_result(step, sampled.get_output())
    if add_drafts is not None:
        add_drafts(result)
    return result


def _with_activations(step: Step, output: HostCopy | None) -> Step:
    assert output is not None
    step.activations = output.wait()
    return step
