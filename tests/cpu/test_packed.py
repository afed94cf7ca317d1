"""Quantized products against the weights that their codes stand for."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from p2p.cpu.packed import FP4, FP8, INT4, INT8, Packed
from p2p.errors import P2PError

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
OUTPUTS, INPUTS = 70, 200  # Neither fills its last panel or slice.
KINDS = {"int4": INT4, "int8": INT8, "fp4": FP4, "fp8": FP8}


def random_weight(kind, group, scale_type, dtype):
    """Every code occurs in it. Whole numbers with float16 scales also have zero points."""
    torch.manual_seed(0)
    codes = torch.randint(2 ** kind[0], (OUTPUTS, INPUTS), dtype=torch.uint8)
    if kind == FP8:
        codes[codes & 127 == 127] = 0  # NaN
    scales, zeros = torch.rand(OUTPUTS, -(-INPUTS // group)).to(scale_type), 0
    if not kind[1]:
        zeros = torch.randint(16, scales.shape).int() if scale_type == torch.float16 else 8
    values = {FP8: lambda: codes.view(torch.float8_e4m3fn), FP4: lambda: E2M1[codes.long()]}
    columns = torch.arange(INPUTS) // group
    offsets = zeros if isinstance(zeros, int) else zeros[:, columns]
    weight = (values.get(kind, lambda: codes)().double() - offsets) * scales[:, columns]
    return Packed(kind, codes, scales, zeros, group, dtype), weight


def check(kind, group, scale_type, dtype):
    product, weight = random_weight(kind, group, scale_type, dtype)
    x, bias = torch.randn(203, INPUTS).to(dtype), torch.randn(OUTPUTS).to(dtype)
    got, expected = product(x, None, bias), x.double() @ weight.T + bias
    assert (got - expected).norm() / expected.norm() < max(torch.finfo(dtype).eps / 3, 1e-6)
    # A row's result does not depend on its batch.
    for rows in (1, 2, 7):
        assert torch.equal(product(x[:rows], None, bias), got[:rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_product_is_that_of_the_dequantized_weight(kind, dtype):
    check(kind, 32, torch.bfloat16, dtype)
    check(kind, 128, torch.float16, dtype)
    check(kind, INPUTS, torch.float32, dtype)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_the_inputs_hides_no_fault_and_leaves_zero_alone(bad):
    product, _ = random_weight(INT4, 32, torch.bfloat16, torch.bfloat16)
    x = torch.zeros(2, INPUTS, dtype=torch.bfloat16)
    x[0, 77] = bad
    faulty, zero = product(x, None, None)
    assert not faulty.isfinite().any()
    assert not zero.any()


def test_four_bit_weights_take_little_more_than_four_bits():
    codes, scales = torch.zeros(256, 1024, dtype=torch.uint8), torch.rand(256, 8).bfloat16()
    assert 8 * Packed(INT4, codes, scales, 8, 128, torch.bfloat16).panels.nbytes == 4.125 * 2**18


def test_groups_that_are_too_small_are_refused():
    with pytest.raises(P2PError, match="groups of 8 need a GPU"):
        random_weight(INT4, 8, torch.float32, torch.float32)


def test_a_processor_without_avx2_gets_the_same(tmp_path):
    plain = {"x86_64": "x86-64-v2"}.get(platform.machine(), "generic")
    variables = {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_CPU_NAME": plain,
        "NUMBA_CPU_FEATURES": "",
    }
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True)


if __name__ == "__main__":
    for each in KINDS.values():
        check(each, 32, torch.float16, torch.bfloat16)
