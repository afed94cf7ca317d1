"""The int8 form of activations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from p2p.engine.stage import int8

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def round_trip(tensor):
    back = torch.empty_like(tensor)
    int8.unpack(int8.pack(tensor), back)
    return back


@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from([1e-3, 1.0, 1e4]),
)
def test_each_token_comes_back_within_two_percent_whatever_its_shape(shape, dtype, size):
    tensor = (noise(*shape) * size).to(dtype)
    error = (round_trip(tensor).float() - tensor.float()).flatten(1).norm(dim=1)
    assert (error <= 0.02 * tensor.float().flatten(1).norm(dim=1)).all()


def test_an_outlier_costs_its_neighbours_far_less_than_under_plain_rounding():
    tensor = noise(64, 32)
    tensor[:, 7] = 200
    plain = (tensor * 127 / 200).round() * 200 / 127
    assert (round_trip(tensor) - tensor).norm() < (plain - tensor).norm() / 4


def test_a_token_is_packed_alike_in_any_batch_and_across_slabs(monkeypatch):
    tensor = noise(7, 100).bfloat16()
    tensor[0] *= 1e4
    whole, back = int8.pack(tensor), round_trip(tensor)
    monkeypatch.setattr(int8, "_VALUES_AT_ONCE", 256)
    assert torch.equal(int8.pack(tensor), whole)
    assert torch.equal(int8.pack(tensor[3:4]), whole[3:4])
    assert torch.equal(round_trip(tensor), back)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 65504), (torch.float16, 1e-5), (torch.bfloat16, 1e30), (torch.float32, 1e-30)],
)
def test_the_ends_of_a_dtypes_range_neither_overflow_nor_vanish(dtype, size):
    tensor = (noise(4, 64).sign() * size).to(dtype)
    assert torch.allclose(round_trip(tensor).float(), tensor.float(), rtol=0.03, atol=0)


def test_zeros_stay_zeros():
    assert not round_trip(torch.zeros(2, 64)).any()


def test_packing_leaves_its_inputs_alone_and_takes_strided_ones():
    tensor, plus = noise(64, 5).T, torch.ones(5, 64)
    assert torch.equal(int8.pack(tensor, plus), int8.pack((noise(64, 5).T + 1).contiguous()))
    assert torch.equal(tensor, noise(64, 5).T)
    assert (plus == 1).all()


def test_the_benchmark_finds_a_small_but_real_change_in_a_real_model(smol):
    from benchmarks.int8 import measure

    found = measure(smol, positions=8)
    assert (found.positions, found.split, found.bytes_ratio) == (8, (18, 12), 34 / 64)
    assert 0 < found.mean_kl < 1e-3
