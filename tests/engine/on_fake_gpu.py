"""The `p2p` command on a machine whose one GPU is faked, in the processes that would use it."""

import functools

from p2p.cli.main import program
from p2p.engine import environment, launch, worker_main


@functools.cache
def fake():
    from tests.engine import fake_cuda  # isort: skip

    import torch

    from p2p.engine import config
    from p2p.engine.stage import probe

    fake_cuda.TOTAL, build, randn = 2**32, config.build_config, torch.randn
    torch.cuda.mem_get_info = fake_cuda.Device.memory_info
    torch.randn = lambda *sizes, device=None, **kwargs: randn(*sizes, **kwargs)
    probe._cpu, probe._rates = probe._gpu, lambda *_: (1e12, 1e14)

    def build_on_the_gpu(*arguments):
        built = build(*arguments)
        built.device_config.device_type = "cuda"
        return built

    config.build_config = build_on_the_gpu


def on_the_gpu(function):
    return lambda *arguments: fake() or function(*arguments)


environment.preload = lambda: None
launch._configure = on_the_gpu(launch._configure)
worker_main._run, worker_main._measure = map(on_the_gpu, (worker_main._run, worker_main._measure))
worker_main.give_way = lambda: None
program()
