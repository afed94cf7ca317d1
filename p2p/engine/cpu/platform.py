"""The platform: vLLM's CPU platform, less everything that needs its compiled CPU kernels."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform

from p2p.errors import P2PError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class PortableCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are all for CUDA."""
        from p2p.engine.cpu import missing_ops

        missing_ops.define()

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "p2p.engine.cpu.worker.PortableCpuWorker"
        parallel.enable_dbo = False
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.kernel_config.enable_jit_warmup = False

        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["none"]
        compilation.ir_enable_torch_wrap = False

        # OpenMP's threads do not survive a fork.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise P2PError("this model's latent or sparse attention needs a GPU.")
        return "p2p.engine.cpu.attention.PagedBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Nothing is compiled, so attention is called directly, past torch's dispatcher."""
        return False

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        pass
