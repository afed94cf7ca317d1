"""The fast layers against torch, vLLM's own forwards and Transformers."""

import copy
import types

import numpy as np
import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from p2p.cpu import experts, layers, linear, mamba
from p2p.cpu.runner.sampling import pick_tokens

both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded_under_a_config():
    torch.manual_seed(0)
    with (
        set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig())),
        torch.no_grad(),
    ):
        yield


def assert_near(actual, expected, dtype):
    tolerance = 2e-5 if dtype == torch.float32 else 3e-2
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_same_when_sped_up(layer, *args):
    expected = layer.forward_native(*copy.deepcopy(args))
    layers.speed_up(layer)
    layer.forward_native = None  # the kernel must do the work
    assert_near(layer(*args), expected, args[-1].dtype)


@both_types
@pytest.mark.parametrize("pack", [None, linear.pack_for_torch, linear.pack_widened])
@pytest.mark.parametrize(
    "shape", [(1, 64, 128), (7, 30, 70), (33, 5, 3), (9, 70, 130), (0, 8, 8)], ids=str
)
def test_every_packing_gives_the_linear_product(dtype, pack, shape):
    rows, inputs, outputs = shape
    x, weight = torch.randn(inputs, rows).to(dtype).T[None], torch.randn(outputs, inputs).to(dtype)
    product = (pack or linear.choose_packing(weight))(weight)

    for bias in (None, torch.randn(outputs).to(dtype)):
        expected = x.double() @ weight.double().T + (0 if bias is None else bias)
        assert_near(product(x, None, bias), expected.to(dtype), dtype)


@both_types
@pytest.mark.parametrize("rows", [2, 3, 11, 24, 267])
def test_a_rows_product_depends_on_neither_the_batch_nor_the_threads(dtype, rows, monkeypatch):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, 330), (300, 330), 300))
    if linear.choose_packing(weight) is not linear.Panels:  # every processor can do it in float32
        x, weight = x.float(), weight.float()
    product = linear.Panels(weight)
    alone = torch.stack([product(row, None, bias) for row in x])
    expected = x.double() @ weight.double().T + bias
    assert_near(alone / 8, expected.to(x.dtype) / 8, x.dtype)

    monkeypatch.setattr(linear, "threads_for", lambda work: 3)
    assert torch.equal(product(x, None, bias), alone)


def test_an_input_of_the_wrong_width_is_refused_before_the_kernel_reads_it():
    with pytest.raises(ValueError, match="8 inputs"):
        linear.Panels(torch.randn(4, 8))(torch.randn(2, 6), None, None)


@both_types
@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
@pytest.mark.parametrize("inputs", [1, 2], ids=["alone", "with a residual"])
def test_norms_match_vllm(dtype, kind, inputs):
    norm = kind(40).to(dtype)
    norm.weight.normal_()

    assert_same_when_sped_up(norm, *torch.randn(inputs, 5, 3, 50).to(dtype)[..., :40])


@both_types
@pytest.mark.parametrize("build", [SiluAndMul, lambda: GeluAndMul("tanh")], ids=["silu", "gelu"])
def test_gates_match_vllm_far_from_zero_too(dtype, build):
    x = torch.randn(5, 80)
    x[0, :6] = torch.tensor([-1e4, -100, -88, 0, 88, 1e4])

    assert_same_when_sped_up(build(), x.to(dtype))


@both_types
@pytest.mark.parametrize("rotated", [40, 16])
def test_rotation_matches_vllm(dtype, rotated):
    query, key, _ = torch.randn(5, 240).to(dtype).split([160, 40, 40], dim=1)
    layer = RotaryEmbedding(40, rotated, 64, 10000, True, dtype)

    assert_same_when_sped_up(layer, torch.tensor([0, 9, 63, 3, 4]), query, key)


@pytest.mark.parametrize(("source", "is_fast"), [(modeling_llama, True), (modeling_cohere, False)])
def test_transformers_rotation_is_replaced_only_where_it_is_the_same(source, is_fast):
    def forward(self, *args):
        return apply_rotary_pos_emb(*args)  # noqa: F821

    module = torch.nn.Module()
    general = types.FunctionType(forward.__code__, vars(source))
    module.forward = types.MethodType(general, module)
    query, key = torch.randn(1, 5, 6, 24).transpose(1, 2).split([4, 2], dim=1)
    cos, sin = torch.randn(2, 1, 5, 12).repeat(1, 1, 1, 2)
    expected = module(query, key, cos, sin)

    layers.speed_up(module)

    assert (module.forward.__func__ is not general) == is_fast
    assert_close(module(query, key, cos, sin), expected)


@pytest.mark.parametrize(
    ("name", "limit", "activate"),
    [
        ("silu", None, lambda gate, up: silu(gate) * up),
        ("silu", 1.5, lambda gate, up: silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)),
        ("swiglustep", 1.5, lambda gate, up: silu(gate).clamp(max=1.5) * up.clamp(-1.5, 1.5)),
        ("relu2_no_mul", None, lambda only: only.relu() ** 2),
    ],
)
def test_experts_give_each_token_its_weighted_sum(name, limit, activate):
    parts = activate.__code__.co_argcount
    x, gate_up, down = torch.randn(6, 8), torch.randn(4, 5 * parts, 8), torch.randn(4, 8, 5)
    weights, chosen = torch.rand(6, 4).topk(2)
    layer = types.SimpleNamespace(
        activation=types.SimpleNamespace(value=name),
        moe_config=types.SimpleNamespace(swiglu_limit=limit, swiglu_alpha=None, swiglu_beta=None),
        apply_router_weight_on_input=False,
    )
    products = [
        tuple(map(linear.pack_without_growing, pair)) for pair in zip(gate_up, down, strict=True)
    ]

    out = experts.Experts(layer, products).apply(layer, x, weights, chosen)

    hidden = activate(*torch.einsum("trhc,tc->trh", gate_up[chosen], x).chunk(parts, -1))
    assert_near(out, torch.einsum("trch,trh,tr->tc", down[chosen], hidden, weights), x.dtype)


def test_mamba_scans_match_the_recurrence_written_as_attention():
    x, dt, (b, c) = torch.randn(7, 4, 3), torch.rand(7, 4), torch.randn(2, 7, 2, 5)
    a, d = -torch.rand(4), torch.randn(4)
    out, states = torch.empty_like(x), torch.zeros(1, 4, 3, 5)

    mamba.scan_prompts(out[:6], states, x, dt, a, b, c, d, None, torch.tensor([0, 6]))
    last = x[6:], dt[6:, :, None], a[:, None, None], b[6:], c[6:], d[:, None], None, None, False
    mamba.scan_step(states, *last, torch.tensor([[0]]), None, -1, out[6:], None, None)

    decay = (dt * a).cumsum(0).T
    fade = (decay[:, :, None] - decay[:, None, :]).exp().tril()
    scores = torch.einsum("tgn,sgn->gts", c, b).repeat_interleave(2, dim=0) * fade
    assert_near(out, torch.einsum("hts,sh,shc->thc", scores, dt, x) + d[:, None] * x, x.dtype)


def test_mambas_convolution_step_continues_the_sequence():
    x, weight, bias = torch.randn(2, 6, 4), torch.randn(6, 4), torch.randn(6)
    states, slots = torch.zeros(5, 6, 3), torch.tensor([3, 1])
    states[slots] = x[..., :3]

    out = mamba.convolve_step(x[..., 3], states, weight, bias, None, slots)

    assert_close(out, torch.conv1d(x, weight[:, None], bias, groups=6)[..., 0])
    assert torch.equal(states[slots], x[..., 1:])


def test_tokens_are_drawn_as_often_as_their_probabilities_say():
    draws, logits = 20_000, torch.full((700,), -torch.inf)
    logits[[3, 300, 301, 699]] = torch.tensor([0.1, 0.6, 0.05, 0.25]).log()

    picked = pick_tokens(
        logits.expand(draws, -1), np.ones(draws), np.full(draws, 5), np.arange(draws)
    )

    assert_close(torch.from_numpy(picked).bincount() / draws, logits.exp(), atol=0.01, rtol=0)


def test_greedy_takes_the_first_of_the_best_and_stays_in_range_on_nan():
    logits = torch.full((3, 700), -5.0)
    logits[0, [650, 290, 291]] = -1
    logits[1, 0], logits[1, 699] = torch.nan, -2
    logits[2] = torch.nan

    assert pick_tokens(logits, *np.zeros((3, 3))).tolist() == [290, 699, 0]
