"""Times this process's device on a layer's work: products with bfloat16 weights, for one token and
for many. No model is run, so the rates hold for any. As a program, it prints them as JSON."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import msgspec
import psutil
import torch

from p2p.machine import devices
from p2p.planning.devices import AVX2_ATTENTION_SHARE, CPU_ATTENTION_SHARE
from p2p.protocol.pool_messages import Machine
from p2p.protocol.wire import MAX_NAME_CHARS

_WEIGHT_BYTES = 2**28  # larger than a cache, as a model's weights are
_PASSES = 5
_GPU_SHARE = 0.92  # what vLLM takes at most

Product = Callable[[torch.Tensor], object]


@torch.inference_mode()
def measure() -> Machine:
    return _cpu() if devices.runs_on_cpu() else _gpu()


def _cpu() -> Machine:
    from p2p.cpu.linear import choose_packing
    from p2p.cpu.native.simd import IS_AVX2

    def packed(weight: torch.Tensor) -> Product:
        product = choose_packing(weight)(weight)
        return lambda inputs: product(inputs, None, None)

    free, cores = psutil.virtual_memory().available, len(os.sched_getaffinity(0))
    bytes_per_s, flops = _rates(torch.randn(1024, 1024).bfloat16(), packed, 128, lambda: None)
    attention = flops * (AVX2_ATTENTION_SHARE if IS_AVX2 else CPU_ATTENTION_SHARE)
    name = f"CPU, {cores} core{'s' * (cores > 1)}"
    return Machine(name, True, 1, free, free, bytes_per_s, flops, attention)


def _gpu() -> Machine:
    def plain(weight: torch.Tensor) -> Product:
        return partial(torch.nn.functional.linear, weight=weight)

    free, total = torch.cuda.mem_get_info()
    usable = int(free - (1 - _GPU_SHARE) * total)
    weight = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    bytes_per_s, flops = _rates(weight, plain, 2048, torch.cuda.synchronize)
    name = torch.cuda.get_device_name()[:MAX_NAME_CHARS]
    return Machine(name, False, 1, max(usable, 0), total, bytes_per_s, flops, flops)


def _rates(
    weight: torch.Tensor,
    ready: Callable[[torch.Tensor], Product],
    many: int,
    wait: Callable[[], None],
) -> tuple[float, float]:
    """Bytes of weights read in a second for one token, and operations for `many`."""
    products = [ready(weight.clone()) for _ in range(_WEIGHT_BYTES // weight.nbytes)]

    def seconds_each(rows: int, used: list[Product]) -> float:
        inputs, passes = torch.randn(rows, weight.shape[1]).to(weight), []
        for _ in range(_PASSES):
            wait()
            started = time.perf_counter()
            for product in used:
                product(inputs)
            wait()
            passes.append(time.perf_counter() - started)
        return statistics.median(passes) / len(used)

    operations = 2 * weight.numel() * many
    return weight.nbytes / seconds_each(1, products), operations / seconds_each(many, products[:16])


if __name__ == "__main__":
    print(msgspec.json.encode(measure()).decode())
