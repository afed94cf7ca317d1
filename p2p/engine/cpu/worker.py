"""The worker: vLLM's CPU worker with no NUMA binding, no profiling run and no warm-up."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import cpu_worker, gpu_worker
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers import vocab_parallel_embedding


def _plain(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


class PortableCpuWorker(cpu_worker.CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        gpu_worker.Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        layer_utils.dispatch_cpu_unquantized_gemm = _plain
        vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _plain
        worker_utils._allocate_kv_cache_buffer = _untouched_zeros

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or 2 << 30

    def _should_warm_up_model(self) -> bool:
        return False


def _untouched_zeros(size: int, device: torch.device) -> torch.Tensor:
    import mmap

    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.int8)
