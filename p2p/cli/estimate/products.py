"""Prints how fast this CPU's stages multiply by bfloat16 weights, as JSON. No model is run."""

import json
import statistics
import time

import torch

from p2p.cpu.linear import choose_packing
from p2p.cpu.native.simd import IS_AVX2

_SIDE = 1024
# Together they are larger than a cache, as a model's weights are.
_MATRICES = 128
_MANY_ROWS = 128
_PASSES = 5


@torch.inference_mode()
def main() -> None:
    weight = torch.randn(_SIDE, _SIDE).bfloat16()
    products = [choose_packing(weight)(weight.clone()) for _ in range(_MATRICES)]

    def seconds_each(rows: int) -> float:
        inputs, passes = torch.randn(rows, _SIDE).bfloat16(), []
        for _ in range(_PASSES):
            started = time.perf_counter()
            for product in products:
                product(inputs, None, None)
            passes.append(time.perf_counter() - started)
        return statistics.median(passes) / _MATRICES

    rates = {
        "bytes_per_s": weight.nbytes / seconds_each(1),
        "flops": 2 * weight.numel() * _MANY_ROWS / seconds_each(_MANY_ROWS),
        "is_avx2": IS_AVX2,
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
