"""Runs each replacement and vLLM's own interpreted Triton kernel on the same arguments."""

import copy
import inspect
import pkgutil
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.metrics import logits as nan_counting

from p2p.cpu import runner
from p2p.cpu.runner.registry import REPLACEMENTS, originals
from tests.cpu.cases import CASES, VOCABULARY, Step
from tests.support.interpreter import speed_up_interpreter

speed_up_interpreter()


def short(name):
    """Two drafters have a kernel of the same name, so theirs keep their package's."""
    module, _, function = name.partition(":")
    return f"{module.split('.')[-2]}:{function}" if module.endswith(".speculator") else function


NAMES = {short(name): name for name in REPLACEMENTS}
# The interpreter cannot run this kernel, so vLLM's torch version of it is the reference.
REFERENCES = {"apply_top_k_top_p": apply_top_k_top_p_pytorch}


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    runner.install()
    monkeypatch.setattr("triton.language.debug_barrier", lambda: None)
    # The interpreter has no libdevice.
    monkeypatch.setattr(nan_counting, "libdevice", SimpleNamespace(isnan=lambda x: x != x))


def outcome(function, name, seed):
    """Everything that the call returned or could have changed."""
    call = CASES[name](Step(seed))
    before = copy.deepcopy((call.args, call.watched))
    result = (function[call.grid] if call.grid else function)(*call.args, **call.kwargs)
    if call.grid:
        result = None
    return tensors_in(before), tensors_in((call.args, call.watched, call.keep(result)))


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    # Addresses, which are uint64, differ from run to run.
    return [value] if torch.is_tensor(value) and value.dtype != torch.uint64 else []


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", NAMES)
def test_a_replacement_does_what_the_triton_kernel_does(name, seed, monkeypatch):
    assert name in CASES, f"add arguments for {name} to tests/cpu/cases.py"
    before, expected = outcome(REFERENCES.get(name, originals[NAMES[name]]), name, seed)
    monkeypatch.setitem(originals, NAMES[name], None)  # so that it cannot pass by falling back
    _, actual = outcome(pkgutil.resolve_name(NAMES[name]), name, seed)

    assert_close(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    if name != "postprocess_mamba_fused_kernel":  # the one whose claim is that nothing changes
        assert len(expected) > len(before) or not all(map(torch.equal, before, expected))


@pytest.mark.parametrize("name", NAMES.values())
def test_a_replacement_takes_every_argument_that_vllms_function_has(name):
    if inspect.isfunction(theirs := originals[name]):
        parameters = inspect.signature(theirs).parameters.values()
        needed = [each.name for each in parameters if each.default is each.empty]
        optional = {each.name: None for each in parameters if each.default is not each.empty}
        inspect.signature(REPLACEMENTS[name]).bind(*needed, **optional)


def test_options_that_a_replacement_lacks_go_to_the_interpreter():
    call = CASES["gumbel_sample"](Step(0))
    name = NAMES["gumbel_sample"]
    bias = torch.zeros_like(call.args[0])
    bias[:, 7] = 1000
    call.args[0].clamp_(min=-50)

    picked = REPLACEMENTS[name](*call.args, **call.kwargs, bias=bias)

    assert picked.unique().tolist() == [7]


def test_top_k_keeps_exactly_k_of_equal_logits():
    logits = torch.zeros(1, VOCABULARY)
    logits[0, 500] = 1

    kept = REPLACEMENTS[NAMES["apply_top_k_top_p"]](logits, torch.tensor([3]), None)

    assert kept[0].isfinite().nonzero().flatten().tolist() == [0, 1, 500]


@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_top_k_and_top_p_match_a_sort_on_flat_and_peaked_rows_with_ties(spread):
    torch.manual_seed(0)
    logits = (torch.randn(12, 3001) * spread).bfloat16().float()
    k = torch.tensor([3001, 1, 40, 2900]).repeat(3)
    p = torch.tensor([0.3, 0.9, 1]).repeat_interleave(4)
    best, order = logits.double().sort(descending=True, stable=True)
    is_kept = torch.arange(3001) < k[:, None]
    shares = best.masked_fill(~is_kept, -torch.inf).softmax(1)
    is_kept &= (shares.cumsum(1) - shares < p[:, None]) | (p[:, None] == 1)
    expected = logits.masked_fill(~is_kept.scatter(1, order, is_kept), -torch.inf)

    assert torch.equal(REPLACEMENTS[NAMES["apply_top_k_top_p"]](logits, k, p), expected)


def test_a_token_sampled_from_a_full_context_spills_into_no_other_request():
    call = CASES["post_update"](Step(0))
    all_tokens, total_lengths = call.args[8:10]
    total_lengths[:] = all_tokens.shape[1]
    before = all_tokens.clone()

    REPLACEMENTS[NAMES["post_update"]](*call.args)

    assert torch.equal(all_tokens, before)
