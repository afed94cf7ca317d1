"""Compiles or loads the kernels that a model will call, so that its first step does not wait."""

import numpy as np
import torch

from p2p.cpu.attention import Batch, PagedAttention
from p2p.cpu.decoder import Stretch
from p2p.cpu.linear import OwnProduct
from p2p.cpu.native import elementwise
from p2p.cpu.native.jit import LIKE
from p2p.cpu.runner.logits import apply_top_k_top_p
from p2p.cpu.runner.sampling import pick_best


def load_kernels(model: torch.nn.Module, dtype: torch.dtype, samples: bool) -> None:
    """Calls each kernel on no rows, with the types that a step gives it."""
    none = np.zeros(0, np.int32)
    batch = Batch(none.astype(np.int64), none.reshape(0, 1), np.zeros(1, np.int32), none)
    like, rows = LIKE[dtype], torch.empty(0, 0, dtype=dtype)
    elementwise.rms_norm(like, 0, 0, 0, 1, 0, 0.0, 0.0)
    elementwise.gate(like, 0, 0, 0, 0, 0.0, 0.0)
    elementwise.rotate(like, 0, 0, 0, 0, 0, 0, 0, 0)
    for module in model.modules():
        if isinstance(product := getattr(module, "cpu_linear", None), OwnProduct):
            product(torch.empty(0, product.inputs, dtype=product.dtype), None, None)
        if isinstance(attention := getattr(module, "impl", None), PagedAttention):
            module.kv_cache[:2].zero_()  # a virtual machine can take milliseconds over a new page
            attention.forward(module, rows, rows, rows, module.kv_cache, batch, rows)
        if isinstance(module.forward, Stretch):
            module.forward.run(rows, rows, rows, batch, 0, 0)
    if samples:
        pick_best(rows)
        pick_best(rows.float())
        apply_top_k_top_p(rows, None, torch.empty(0))
