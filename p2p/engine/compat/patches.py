"""The names in vLLM that a stage replaces. tests/engine/test_contract.py holds each in place."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import model_runner, warmup

from p2p.engine.compat.kv_groups import group_layers
from p2p.engine.compat.sampled import RingPPHandler
from p2p.planning.pacing import max_depth, max_prompt_tokens_in_flight
from p2p.protocol.speculation import max_logits


class StageGroup:
    """Stands in for the pipeline group: this stage's place in the ring, on a one-rank group.

    Models read the place to build their own layers only. Collectives go to the real group, which
    holds no one else, so no torch.distributed call ever waits for another machine.
    """

    def __init__(self, alone: Any, stage: int, stages: int) -> None:
        self._alone = alone
        self.rank_in_group = stage
        self.world_size = stages
        self.is_first_rank = stage == 0
        self.is_last_rank = stage == stages - 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._alone, name)


def allow_many_steps_in_flight() -> None:
    """Lift the engine's limit of one step in flight for each stage."""
    VllmConfig.max_concurrent_batches = property(
        lambda config: max_depth(config.parallel_config.pipeline_parallel_size)
    )
    VllmConfig.max_in_flight_tokens = property(_max_in_flight_tokens)


def _max_in_flight_tokens(config: VllmConfig) -> int:
    """The most that RingScheduler puts in flight, for which sliding-window layers keep KV blocks.

    vLLM would count a full token budget for every step, and refuse to start such a model for want
    of memory. But prompts have a limit of their own, and any other request is in one step at most.
    """
    scheduler = config.scheduler_config
    budget: int = scheduler.max_num_batched_tokens
    most = max_depth(config.parallel_config.pipeline_parallel_size) * budget
    if not scheduler.enable_chunked_prefill:
        return most
    decodes: int = scheduler.max_num_seqs * (1 + getattr(config, "num_speculative_tokens", 0))
    return min(most, max_prompt_tokens_in_flight(budget) + decodes)


def make_worker_a_stage(stage: int, stages: int) -> None:
    """Have the worker that this process starts form a world with its stage's workers alone."""

    def init_world(world_size: int, *args: Any) -> None:
        parallel_state.init_distributed_environment(world_size // stages, *args)

    def init_groups(tensor_parallel: int, _pipeline_parallel: int, *args: Any) -> None:
        parallel_state.ensure_model_parallel_initialized(tensor_parallel, 1, *args)
        parallel_state._PP_SINGLE_STAGE = parallel_state._PP  # a drafter runs whole on one stage
        parallel_state._PP = StageGroup(parallel_state._PP, stage, stages)

    gpu_worker.init_distributed_environment = init_world
    gpu_worker.ensure_model_parallel_initialized = init_groups
    model_runner.PPHandler = RingPPHandler


def warm_up_on_few_drafts(config: VllmConfig) -> None:
    """vLLM would give every request a whole draft, whose logits can take gigabytes."""
    fitting = warmup._cap_num_warmup_reqs
    most = max_logits(config.scheduler_config.max_num_seqs) // (1 + config.num_speculative_tokens)

    def few(runner: Any, requests: int, tokens_each: int) -> int:
        return int(
            fitting(runner, min(requests, most) if tokens_each > 1 else requests, tokens_each)
        )

    warmup._cap_num_warmup_reqs = few


def allow_stages_of_different_sizes() -> None:
    """On rank 0, whose engine plans the KV cache of every stage."""
    from vllm.v1.engine import core

    core.get_global_kv_cache_groups = group_layers
