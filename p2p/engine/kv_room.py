"""Each stage sizes its own KV cache, so that the scheduler need not know where the layers are.

A stage is told the model's KV cache groups. It allocates the blocks that it can for its own layers,
and says how many. The scheduler then hands out only those that every stage has.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue, KVCacheBlock
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from p2p.errors import P2PError
from p2p.protocol.messages import Method

# A stage answers these with the number of blocks that it holds, or None for no cache.
ALLOCATING = ("initialize_from_config", "extend_kv_cache")
ALL_THAT_FIT = 0  # as a number of blocks
_MAX_BLOCKS = 2**19  # the scheduler keeps an object for each


def for_any_cut(cache: KVCacheConfig, blocks: int) -> KVCacheConfig:
    return replace(
        cache, num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[], pipeline_stages=()
    )


class KVRoom:
    """A stage's side: passes start-up calls on, with sizes cut to what the worker measured."""

    def __init__(
        self, config: VllmConfig, rank: int, call: Callable[..., Any], max_bytes: int | None = None
    ) -> None:
        self._config, self._rank, self._call, self._max_bytes = config, rank, call, max_bytes
        self.block_bytes = self._bytes = self._blocks = 0
        self._layers: dict[str, Any] = {}
        self._layouts: list[str] = []
        self._groups: list[Any] = []

    def call(self, method: Method, args: tuple[Any, ...]) -> Any:
        if method == "initialize_from_config":
            return self._allocate(args[0])
        if method == "extend_kv_cache":
            if (blocks := min(args[0], self._blocks)) < args[0]:
                self._check_enough()
            self._call(method, (blocks,))
            return blocks
        if method == "set_kv_cache_layout":
            # No cache leaves its stage, so one on another kind of device may lay its own out.
            self._layout = args[0] if args[0] in self._layouts else self._layouts[0]
            args = (self._layout, *args[1:])
        answer = self._call(method, args)
        if method == "get_kv_cache_layer_configs":
            self._layers = answer
        elif method == "get_supported_kv_cache_layouts":
            self._layouts = answer
        elif method == "determine_available_memory":
            answer = self._bytes = min(answer, self._max_bytes or answer)
        elif method == "compile_or_warm_up_model" and answer.num_kv_blocks is not None:
            self._blocks = min(self._blocks, answer.num_kv_blocks)
        return answer

    def _allocate(self, planned: KVCacheConfig) -> int | None:
        config = self._config
        self._groups = groups = [self._own(group) for group in planned.global_kv_cache_groups]

        def tensors(blocks: int) -> Any:
            builder = get_kv_cache_config_builder(config)
            return builder.get_kv_cache_config_from_groups(config, groups, blocks).kv_cache_tensors

        # Every tensor gives the size of the allocation that they all share.
        self.block_bytes = max((t.size for t in tensors(1) if not t.host_resident), default=0)
        fitting = max(self._bytes, 0) // self.block_bytes if self.block_bytes else _MAX_BLOCKS
        self._blocks = min(planned.num_blocks or _MAX_BLOCKS, fitting)
        # An extensible cache is measured after warm-up, which may also lower the length.
        is_early = config.cache_config.enable_extensible_kv_cache and self._blocks > 1
        if self._blocks != planned.num_blocks and not is_early:
            self._check_enough()
        own = replace(
            planned,
            num_blocks=self._blocks,
            kv_cache_tensors=tensors(self._blocks),
            kv_cache_groups=groups,
            kv_cache_layout=self._layout,
        )
        self._call("initialize_from_config", ([own] * (self._rank + 1),))
        return self._blocks if self.block_bytes else None

    def _own(self, group: KVCacheGroup) -> KVCacheGroup:
        """This stage's layers in it. Who held them when it was planned may have had other heads."""
        specs = {}
        for name, planned in group.for_layers(self._layers).kv_cache_specs.items():
            spec = self._layers[name].spec
            # vLLM enlarges some layers' pages, to make all alike.
            sizes = {"block_size": planned.block_size, "page_size_padded": planned.page_size_padded}
            specs[name] = planned if replace(spec, **sizes) == planned else spec
            if specs[name].block_size != planned.block_size:
                raise P2PError(
                    f"rank {self._rank} needs KV blocks of {spec.block_size} tokens, and the ring "
                    f"has {planned.block_size}. Give it as many GPUs as the stage that it replaces."
                )
        return replace(group, kv_cache_specs=specs)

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
    """The scheduler's side: hand out `blocks` of a pool in which none is used or cached."""
    owner = weakref.ref(pool)
    pool.blocks += [KVCacheBlock(number, pool=owner) for number in range(len(pool.blocks), blocks)]
    pool.num_gpu_blocks = blocks
    pool.free_block_queue = FreeKVCacheBlockQueue(pool.blocks[1:blocks])
