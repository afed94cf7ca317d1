"""LoRA on linear layers. vLLM's own CPU path copies a whole adapter for every token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from p2p.cpu.native.adapters import adapt
from p2p.cpu.native.jit import LIKE
from p2p.cpu.native.threads import threads_for
from p2p.errors import P2PError


def add_to_product(
    punica: Any,
    out: Tensor,
    x: Tensor,
    downs: Sequence[Tensor],
    ups: Sequence[Tensor],
    scale: float,
    widths: Sequence[int],
    **_: Any,
) -> None:
    """There is a pair of stacks for each of the joined matrices. vLLM has already scaled them."""
    if not out.dtype == x.dtype == downs[0].dtype:
        raise P2PError("a lora_dtype other than the model's needs a GPU.")
    slots, x, at = punica.token_lora_indices.numpy(), x.contiguous(), out.data_ptr()
    # The kernel takes bare addresses, and checks nothing.
    assert scale == 1 and out.stride(-1) == 1 and len(slots) == len(x) == len(out)
    assert x.shape[1] == downs[0].shape[-1] and sum(widths) <= out.shape[1]
    for down, up, width in zip(downs, ups, widths, strict=True):
        if up.stride(-2) != 1:  # vLLM copies adapters into it, whichever way it lies.
            up.data = up.mT.contiguous().mT
        rank, inputs = down.shape[-2:]
        addresses = x.data_ptr(), down.data_ptr(), up.data_ptr(), at
        sizes = inputs, rank, up.shape[-2], inputs, out.stride(0)
        adapt(
            threads_for(4 * len(x) * rank * (inputs + width)),
            LIKE[x.dtype],
            slots,
            addresses,
            sizes,
        )
        at += width * out.itemsize


SWAPS = {"vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.add_lora_linear": add_to_product}
