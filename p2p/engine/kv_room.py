"""Lets a ring go on with a stage that has less room for KV cache than rank 0 planned for.

Such a stage allocates the blocks that it can, and says how many. The scheduler then hands out only
those that every stage has, so the others keep their caches as they are.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue
from vllm.v1.kv_cache_interface import KVCacheConfig

from p2p.errors import P2PError
from p2p.protocol.messages import Method

# A stage answers these with the number of blocks that it holds, or None for no cache.
ALLOCATING = ("initialize_from_config", "extend_kv_cache")


def kv_bytes(cache: KVCacheConfig) -> int:
    """Every tensor of a KV cache gives the size of the allocation that they all share."""
    return max((each.size for each in cache.kv_cache_tensors if not each.host_resident), default=0)


class KVRoom:
    """A stage's side: passes start-up calls on, with sizes cut to what the worker measured."""

    def __init__(self, config: VllmConfig, rank: int, call: Callable[..., Any]) -> None:
        self._config, self._rank, self._call = config, rank, call
        self._bytes = self._blocks = 0
        self._groups: list[Any] = []

    def call(self, method: Method, args: tuple[Any, ...]) -> Any:
        if method == "initialize_from_config":
            return self._allocate(list(args[0]))
        if method == "extend_kv_cache":
            if (blocks := min(args[0], self._blocks)) < args[0]:
                self._check_enough()
            self._call(method, (blocks,))
            return blocks
        answer = self._call(method, args)
        if method == "determine_available_memory":
            self._bytes = answer
        elif method == "compile_or_warm_up_model" and answer.num_kv_blocks is not None:
            self._blocks = min(self._blocks, answer.num_kv_blocks)
        return answer

    def _allocate(self, caches: list[KVCacheConfig]) -> int | None:
        config, planned = self._config, caches[self._rank]
        self._blocks, self._groups = planned.num_blocks, planned.kv_cache_groups
        if (size := kv_bytes(planned)) > self._bytes:
            self._blocks = max(0, self._bytes // (size // planned.num_blocks))
            # An extensible cache is measured after warm-up, which may also lower the length.
            if not (config.cache_config.enable_extensible_kv_cache and self._blocks > 1):
                self._check_enough()
            builder = get_kv_cache_config_builder(config)
            smaller = builder.get_kv_cache_config_from_groups(config, self._groups, self._blocks)
            tensors = smaller.kv_cache_tensors
            caches[self._rank] = replace(planned, num_blocks=self._blocks, kv_cache_tensors=tensors)
        self._call("initialize_from_config", (caches,))
        return self._blocks if size else None

    def _check_enough(self) -> None:
        config, blocks = self._config, self._blocks
        # vLLM never hands out block 0.
        needed = 1 + sum(group.max_allocated_blocks_per_request(config) for group in self._groups)
        if blocks < needed:
            raise P2PError(
                f"rank {self._rank} has room for {blocks} KV blocks, and one request of the "
                f"ring's greatest length ({config.model_config.max_model_len} tokens) needs "
                f"{needed}. Give it more memory (--gpu-memory-utilization), or start rank 0 again "
                "with a lower --max-model-len."
            )


def resize(pool: BlockPool, blocks: int) -> None:
    """Rank 0's side: hand out only the first `blocks` of a pool in which none is used or cached."""
    pool.num_gpu_blocks = blocks
    pool.free_block_queue = FreeKVCacheBlockQueue(pool.blocks[1:blocks])
