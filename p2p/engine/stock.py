"""vLLM's own pipeline parallelism between nodes, as `--nnodes` runs it: a benchmark's baseline."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from p2p.engine.leader.context import Leader
from p2p.engine.leader.generator import Generator
from p2p.engine.leader.watchdog import Progress
from p2p.settings import Settings

_DEFAULTS = {
    "language_model_only": True,
    # Its steps do not overlap their round trips, so over a slow link the fewest steps are fastest.
    "pp_microbatch_min_tokens": 0,
}


def configure(
    model: str, node: int, nodes: int, head: str, options: Mapping[str, Any]
) -> VllmConfig:
    """`head` is node 0's address."""
    args = EngineArgs(
        model=model,
        pipeline_parallel_size=nodes,
        nnodes=nodes,
        node_rank=node,
        master_addr=head,
        distributed_executor_backend="mp",
        **{**_DEFAULTS, **options},
    )
    return args.create_engine_config(UsageContext.LLM_CLASS, headless=node > 0)


def lead(config: VllmConfig, settings: Settings) -> Generator:
    return Generator(Leader(settings, config, (), None, Progress()))


def follow(config: VllmConfig) -> None:
    """What `vllm serve --headless` does on a node above 0."""
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)
