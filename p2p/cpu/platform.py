"""The platform: vLLM's CPU platform, less everything that needs its compiled CPU kernels."""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

from p2p import cpu
from p2p.errors import P2PError
from p2p.shards.cpu_limits import what_needs_a_gpu

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's activation layers fetch these compiled operators when they are built, even if unused.
_LOOKED_UP_OPS = (
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "silu_and_mul",
)

# Quantizations whose kernels on a GPU take only some types of activations.
_ANY_TYPE = "auto_awq:AutoAWQConfig auto_gptq:AutoGPTQConfig fp8:Fp8Config mxfp4:Mxfp4Config"


class PortableCpuPlatform(CpuPlatform):
    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        """vLLM calls this before it holds the model's type against those of a GPU's kernels."""
        from p2p.cpu.runner.registry import swap

        method = "vllm.model_executor.layers.quantization.{}.get_supported_act_dtypes.__func__"
        types = [torch.float32, torch.bfloat16, torch.float16]
        swap({method.format(config): lambda _: types for config in _ANY_TYPE.split()})

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are all for CUDA."""
        for name in _LOOKED_UP_OPS:
            setattr(torch.ops._C, name, None)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        if cpu.holds_layers:
            _refuse_what_needs_a_gpu(vllm_config)
        cache = vllm_config.cache_config
        if cache.user_specified_block_size and cache.block_size % 16:
            raise P2PError(
                f"without a GPU, block_size must be a multiple of 16, not {cache.block_size}."
            )

        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "p2p.cpu.worker.PortableCpuWorker"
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
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The same block sizes as on a GPU."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_sparse:
            raise P2PError("sparse attention needs a GPU.")
        if attn_selector_config.attn_type == "encoder_only":
            return "p2p.cpu.encoder.EncoderBackend"
        if attn_selector_config.use_mla:
            return "p2p.cpu.latent.LatentBackend"
        return "p2p.cpu.attention.PagedBackend"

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
        from p2p.cpu import runner

        runner.install()


def _refuse_what_needs_a_gpu(vllm_config: "VllmConfig") -> None:
    model = vllm_config.model_config
    if model is not None:
        asked = {"quant_method": model.quantization} if model.quantization else {}
        stated = model.hf_config.to_dict()
        stated["quantization_config"] = (stated.get("quantization_config") or {}) | asked
        if part := what_needs_a_gpu(stated):
            raise P2PError(f"this model needs a GPU, for {part}.")
    if "experts" in (getattr(vllm_config.lora_config, "target_modules", None) or ()):
        raise P2PError("an adapter that changes experts needs a GPU. Merge it into the model.")
    cache_dtype = vllm_config.cache_config.cache_dtype
    if cache_dtype not in ("auto", "bfloat16", "float16"):
        raise P2PError(f"kv_cache_dtype={cache_dtype} needs a GPU. Leave it at auto.")
    parallel = vllm_config.parallel_config
    if (
        parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        or parallel.enable_expert_parallel
        or vllm_config.kv_transfer_config is not None
    ):
        raise P2PError("context parallelism, expert parallelism and KV connectors need a GPU.")
