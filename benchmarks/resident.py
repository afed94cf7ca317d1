"""Prints how many bytes of memory a model adds to one process, with a small KV cache."""

import importlib
import sys

import psutil

from p2p.cli.bench.isolation import isolate
from p2p.data.prompts import requests_from_texts
from p2p.engine import environment, launch
from p2p.settings import Settings


def main(model: str) -> None:
    isolate()
    environment.prepare(0, (), None)
    environment.preload()
    importlib.import_module("p2p.engine.leader.generator")
    settings = Settings(model=model, max_model_len=64, max_num_seqs=1)
    before = psutil.Process().memory_info().rss
    with launch.lead(launch.generator, settings) as generator:
        list(generator.generate(requests_from_texts(["a"]), {"max_tokens": 2}))
        print(psutil.Process().memory_info().rss - before)


if __name__ == "__main__":
    main(sys.argv[1])
