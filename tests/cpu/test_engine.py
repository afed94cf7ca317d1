"""Stock vLLM engines on the plugin. The tiny Gemma 3 has two cache groups and a short window."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.cpu import engines
from tests.cpu.engines import PROMPTS
from tests.support.checkpoints import LAYERS, build
from tests.support.heads import build_eagle

every_engine = pytest.mark.parametrize("name", ["plain", "draft model", "eagle3", "ngram"])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    gemma, llama, qwen = (
        str(build(kind, tmp_path_factory.mktemp(kind))) for kind in ("gemma3", "llama", "qwen2")
    )
    head = str(build_eagle("eagle3", tmp_path_factory.mktemp("head")))
    three = {"num_speculative_tokens": 3}
    return {
        "plain": (gemma, None),
        "draft model": (llama, {"method": "draft_model", "model": llama, **three}),
        "eagle3": (llama, {"method": "eagle3", "model": head, **three}),
        "ngram": (qwen, {"method": "ngram", "prompt_lookup_max": 3, **three}),
    }


@pytest.fixture(scope="module")
def seen(jobs, tmp_path_factory):
    report = tmp_path_factory.mktemp("engine") / "report.json"
    command = [sys.executable, engines.__file__, json.dumps(jobs), report]
    subprocess.run(command, check=True, timeout=300)
    return json.loads(report.read_text())


@pytest.fixture
def logits_of(jobs, name):
    model = AutoModelForCausalLM.from_pretrained(jobs[name][0], dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach()


@every_engine
def test_no_step_of_the_gpu_runner_interprets_or_compiles_a_kernel(seen, name):
    assert seen[name]["runner"] == "GPUModelRunner"
    assert seen[name]["interpreted"] == []
    assert not seen[name]["compiled_late"]
    assert bool(seen[name]["drafted"]) == (name != "plain")


@every_engine
def test_greedy_tokens_equal_transformers_through_chunked_and_cached_prefills(
    seen, name, logits_of
):
    assert any(seen["plain"]["cached"])
    for prompt, tokens in zip(PROMPTS, seen[name]["greedy"], strict=True):
        assert len(tokens) == 24
        assert logits_of(prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


@every_engine
def test_prompt_logprobs_equal_transformers(seen, name, logits_of):
    prompt = PROMPTS[3]
    expected = logits_of(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]

    assert seen[name]["prompt_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(seen):
    plain = seen["plain"]

    assert plain["seeded_alone"] == plain["seeded_in_a_batch"]
    assert plain["greedy"][3] not in plain["seeded_alone"]


@every_engine
def test_min_tokens_logit_bias_and_grammars_shape_the_answer(seen, name):
    assert seen[name]["early_stop"].index(2) == 5
    assert seen[name]["choice"] in ("yes", "no")


def test_a_model_that_drafts_for_itself_is_mostly_right(seen):
    assert seen["draft model"]["accepted"] > 0.4 * seen["draft model"]["drafted"]


@pytest.mark.parametrize("name", ["draft model", "ngram"])
def test_fused_layers_give_the_same_bits_as_one_by_one(seen, name):
    fused, one_by_one = seen[name]["fused_and_not"]

    assert seen[name]["stretches"] == [LAYERS]
    assert fused == one_by_one


def test_layers_are_not_fused_across_the_states_that_eagle3_reads(seen):
    assert seen["eagle3"]["stretches"] == [1, 2, 2, 1]
