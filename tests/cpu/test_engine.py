"""One stock vLLM engine on the plugin, with a tiny Gemma 3: two cache groups and a short window."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.cpu import ordinary_steps
from tests.cpu.ordinary_steps import PROMPTS
from tests.support.checkpoints import build


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build("gemma3", tmp_path_factory.mktemp("gemma3"))


@pytest.fixture(scope="module")
def seen(folder, tmp_path_factory):
    report = tmp_path_factory.mktemp("engine") / "report.json"
    subprocess.run(
        [sys.executable, ordinary_steps.__file__, folder, report], check=True, timeout=300
    )
    return json.loads(report.read_text())


@pytest.fixture(scope="module")
def logits_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach()


def test_the_gpu_runner_interprets_no_kernel_in_ordinary_steps(seen):
    assert seen["runner"] == "GPUModelRunner"
    assert seen["interpreted"] == []


def test_greedy_tokens_equal_transformers_through_chunked_and_cached_prefills(seen, logits_of):
    assert any(seen["cached"])
    for prompt, tokens in zip(PROMPTS, seen["greedy"], strict=True):
        assert len(tokens) == 24
        assert logits_of(prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


def test_prompt_logprobs_equal_transformers(seen, logits_of):
    prompt = PROMPTS[3]
    expected = logits_of(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]

    assert seen["prompt_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(seen):
    assert seen["seeded_alone"] == seen["seeded_in_a_batch"] != seen["greedy"][3]


def test_min_tokens_logit_bias_and_grammars_shape_the_answer(seen):
    assert seen["early_stop"].index(2) == 5
    assert seen["choice"] in ("yes", "no")
