"""The worker: vLLM's CPU worker with no NUMA binding, no profiling run and no dummy step."""

import gc
import os
from typing import Any

import psutil
import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed, startup_omp_num_threads
from vllm.v1.worker import cpu_worker, gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from p2p.cpu import (
    adapters,
    decoder,
    delta,
    experts,
    latent,
    layers,
    linear,
    mamba,
    memory,
    quantized,
    warmup,
)
from p2p.cpu.runner.registry import swap
from p2p.cpu.runner.sampling import divide_while_picking

_DEFAULT_CACHE_BYTES = 4 << 30

_SWAPS = {
    "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm": linear.pack_layer,
    "vllm.v1.worker.utils:_allocate_kv_cache_buffer": memory.untouched_zeros,
    **quantized.SWAPS,
    **latent.SWAPS,
    **delta.SWAPS,
    **experts.SWAPS,
    **adapters.SWAPS,
    "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d:causal_conv1d_update_cpu": (
        mamba.convolve_step
    ),
    "vllm._cpu_ops:selective_state_update_cpu": mamba.scan_step,
    "vllm._cpu_ops:mamba_chunk_scan_fwd_cpu": mamba.scan_prompts,
}


class PortableCpuWorker(cpu_worker.CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # CPUWorker's own constructor binds memory with a compiled operator.
        gpu_worker.Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        swap(_SWAPS)

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self._use_our_threads()
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        # vLLM collects garbage five times while it loads, each time through all that it imported.
        gc.freeze()
        super().load_model(*args, **kwargs)
        self._use_our_threads()  # vLLM has just dropped to one, as suits a GPU
        for model in self._models():
            layers.speed_up(model)
            decoder.fuse_layers(model)
        if self.model_runner.sampler is not None:
            divide_while_picking(self.model_runner.sampler)
        memory.settle_heap()

    def determine_available_memory(self) -> int:
        """The KV cache's size in bytes."""
        wanted = self.cache_config.kv_cache_memory_bytes
        # Not what is free: a stage that starts again must find the room that it had before.
        stage = min(_DEFAULT_CACHE_BYTES, psutil.virtual_memory().total // 4)
        return wanted or stage // self.parallel_config.tensor_parallel_size

    def compile_or_warm_up_model(self) -> Any:
        samples = self.model_runner.sampler is not None
        for model in self._models():
            warmup.load_kernels(model, self.model_config.dtype, samples)
        return super().compile_or_warm_up_model()

    def _should_warm_up_model(self) -> bool:
        return False

    def _models(self) -> list[torch.nn.Module]:
        drafter = getattr(self.model_runner.speculator, "model", None)
        models = self.model_runner.get_model(), drafter
        return [model for model in models if isinstance(model, torch.nn.Module)]

    def _use_our_threads(self) -> None:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        if asked.isdecimal() and int(asked) > 0:
            torch.set_num_threads(int(asked))
        else:
            torch.set_num_threads(
                startup_omp_num_threads(self.parallel_config.tensor_parallel_size)
            )
