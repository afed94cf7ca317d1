"""The `p2p` command on a machine whose one GPU is faked."""

from tests.engine import fake_cuda  # isort: skip

import torch

from p2p.cli.main import program
from p2p.engine import config, environment
from p2p.engine.stage import probe

fake_cuda.TOTAL, build, randn = 2**32, config.build_config, torch.randn
torch.cuda.mem_get_info = fake_cuda.Device.memory_info
torch.randn = lambda *sizes, device=None, **kwargs: randn(*sizes, **kwargs)
probe._cpu, probe._rates = probe._gpu, lambda *_: (1e12, 1e14)
environment.preload = lambda: None


def build_on_the_gpu(*arguments):
    built = build(*arguments)
    built.device_config.device_type = "cuda"
    return built


config.build_config = build_on_the_gpu
program()
