"""Prints the bytes that a loaded model's tensors take, and all that it adds to its process."""

import importlib
import sys
from typing import Any

import psutil

from p2p.cli.bench.isolation import isolate


def _held_bytes(model: Any) -> int:
    products = (getattr(module, "cpu_linear", None) for module in model.modules())
    tensors = [*model.parameters(), *(p.panels for p in products if p and hasattr(p, "panels"))]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def main(model: str) -> None:
    isolate()  # before an import starts a thread
    from p2p.data.prompts import requests_from_texts
    from p2p.engine import environment, launch
    from p2p.settings import Settings

    environment.prepare(0, (), None)
    environment.preload()
    importlib.import_module("p2p.engine.leader.generator")
    settings = Settings(model=model, max_model_len=64, max_num_seqs=1)
    before = psutil.Process().memory_info().rss
    with launch.lead(launch.generator, settings) as generator:
        list(generator.generate(requests_from_texts(["a"]), {"max_tokens": 2}))
        print(
            *generator.engine.apply_model(_held_bytes), psutil.Process().memory_info().rss - before
        )


if __name__ == "__main__":
    main(sys.argv[1])
