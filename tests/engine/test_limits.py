"""The front's limits are the model runner's. tests/pipeline/test_faults.py runs rings at them."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample import logit_bias

from p2p.engine.leader import limits
from p2p.protocol.options import LIMITS

VLLM = Path(vllm.__file__).parent
RUNNER = VLLM / "v1/worker/gpu"
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(get_vocab_size=lambda: 9000, max_model_len=100),
    parallel_config=SimpleNamespace(pipeline_parallel_size=2),
)


def check(prompt=(1,), media=None, ends=(), **sampling):
    params = SamplingParams(**sampling)
    params.update_from_generation_config({"eos_token_id": list(ends)})
    request = SimpleNamespace(sampling_params=params, prompt_token_ids=prompt, mm_features=media)
    limits.check(request, CONFIG)


def test_the_runner_has_no_other_reason_to_refuse_a_request():
    """When an upgrade fails this, check the new reason in limits.py."""
    files = [*RUNNER.glob("sample/*.py"), *RUNNER.glob("model_states/*.py"), RUNNER / "states.py"]
    reasons = {
        ast.unparse(node.test)
        for file in files
        for function in ast.walk(ast.parse(file.read_text()))
        if getattr(function, "name", "") == "add_request"
        for node in ast.walk(function)
        if isinstance(node, ast.Assert)
        or (isinstance(node, ast.If) and any(isinstance(each, ast.Raise) for each in node.body))
    }
    ours = {
        "num_allowed_token_ids > MAX_NUM_ALLOWED_TOKEN_IDS",
        "num_logit_bias > MAX_NUM_LOGIT_BIAS_TOKENS",
        "num_stop_token_ids > MAX_NUM_STOP_TOKEN_IDS",
    }
    vllms_front = {
        "n > MAX_LOGPROB_TOKEN_IDS",
        "num_bad_words > max_num_bad_words",
        "len(flattened_tokens) > max_total_tokens",
    }
    not_the_requests = {
        "len(self.free_indices) > 0",
        "prefill_len >= prompt_len",
        "mamba_block_size is not None",
        "new_req_data.prompt_token_ids is not None",
    }
    assert reasons == ours | vllms_front | not_the_requests


def test_stages_take_from_rank_0_each_variable_by_which_they_limit_a_request():
    texts = [f.read_text() for f in (VLLM / "sampling_params.py", *RUNNER.glob("sample/*.py"))]
    read = {
        node.attr
        for text in texts
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute) and node.attr.startswith("VLLM_MAX_")
    }
    assert read - {"VLLM_MAX_N_SEQUENCES"} == set(LIMITS)  # a stage is sent one sample at a time


@pytest.mark.parametrize(
    ("most", "asking"),
    [
        (logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS, lambda ids: {"logit_bias": dict.fromkeys(ids, 1.0)}),
        (logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS, lambda ids: {"allowed_token_ids": ids}),
        (logit_bias.MAX_NUM_STOP_TOKEN_IDS, lambda ids: {"ends": ids, "min_tokens": 1}),
    ],
)
def test_a_list_may_be_as_long_as_the_runners_array_and_no_longer(most, asking):
    check(**asking(list(range(most))))
    with pytest.raises(VLLMValidationError, match=f"asks for {most + 1} tokens, and {most} are"):
        check(**asking(list(range(most + 1))))


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"seed": 2**63}, "seed"),
        ({"seed": -(2**63) - 1}, "seed"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"logit_bias": {1: float("inf")}}, "logit_bias"),
        ({"repetition_penalty": 1e300}, "repetition_penalty"),
        ({"top_k": 2**70}, "cannot be used"),
        ({"stop": "\ud800"}, "cannot be used"),
        ({"stop_token_ids": list(range(128)), "ends": [500]}, "Too many stop_token_ids"),
        ({"ends": [9000], "min_tokens": 1}, "stop tokens holds token 9000"),
        ({"prompt": [1, 9000]}, "the prompt holds token 9000"),
        ({"media": ["an image"]}, "only text"),
    ],
)
def test_a_value_that_a_stage_could_not_hold_is_refused(asked, named):
    with pytest.raises(VLLMValidationError, match=named):
        check(**asked)
