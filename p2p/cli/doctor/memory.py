"""Whether some stages' weights, and one longest request, fit their devices. No I/O."""

from collections.abc import Mapping
from typing import Any

from p2p.cli.doctor.devices import Device
from p2p.cli.doctor.findings import Finding, failed, ok, warning
from p2p.node.weights import Weights
from p2p.shards.files import GIB, size_text

# What is left after activations, graphs and the runtime, by vLLM's own default.
_GPU_SHARE = 0.92
_CPU_CACHE_BYTES = 4 * GIB  # the CPU plugin takes this, or a quarter of what is free
_SHRINKS_WEIGHTS = ("quantization", "cpu_offload_gb")
_MAKE_ROOM = (
    "Use more stages, give this one fewer layers (--layers), or end what else uses the memory. "
    "`p2p estimate` finds a cut that fits."
)


def check_memory(
    devices: list[Device], stages: list[Weights], options: Mapping[str, Any]
) -> Finding:
    # Tensor parallelism deals the weights out evenly, so the smallest device counts.
    free = min(device.free_bytes for device in devices) * len(devices)
    total = min(device.total_bytes for device in devices) * len(devices)
    weights = sum(stage.loaded_bytes for stage in stages)
    if devices[0].is_gpu:
        share = options.get("gpu_memory_utilization")
        if isinstance(share, int | float):
            if total * share > free:
                return failed(
                    "memory",
                    f"--gpu-memory-utilization asks for {size_text(total * share)}, and "
                    f"{size_text(free)} is free",
                    "Lower it, or end what else uses the GPU.",
                )
            free = int(total * share)
        for_cache = min(free, total * _GPU_SHARE) - weights
    elif any(stage.is_quantized for stage in stages):
        fix = "Use a GPU, or the model's 16-bit version."
        return failed("memory", "the model is quantized, which a CPU cannot run", fix)
    else:
        for_cache = min(_CPU_CACHE_BYTES * len(stages), (free - weights) / 4)
    if isinstance(chosen := options.get("kv_cache_memory_bytes"), int):
        for_cache = min(chosen * len(stages) * len(devices), free - weights)

    text = f"{size_text(weights)} of weights in {size_text(free)}"
    if weights >= free:
        report = warning if any(map(options.get, _SHRINKS_WEIGHTS)) else failed
        return report("memory", f"{text} do not fit", _MAKE_ROOM)
    if for_cache <= 0:
        return warning("memory", f"{text} leave next to nothing for the KV cache", _MAKE_ROOM)
    if not (per_token := sum(stage.kv_bytes_per_token or 0 for stage in stages)):
        return ok("memory", text)
    tokens, context = int(for_cache // per_token), stages[0].context
    text += f" leave KV cache for about {tokens:,} tokens"
    if context and tokens < context:
        fix = "Pass --max-model-len auto, or give this stage fewer layers."
        return warning("memory", f"{text}, and one request may have {context:,}", fix)
    return ok("memory", text)
