"""A sample of the sweep, with each kind of layer, and what the docs' table must say."""

import pytest

from tests.conformance import sweep, table

SAMPLE = {
    "Qwen3NextForCausalLM": "gated delta",
    "Kimi-K2": "latent attention",
    "Qwen3_5MoeForConditionalGeneration": "gated delta beside a vision tower",
    "GptOssForCausalLM": "sinks, and experts with biases",
    "Llama4ForConditionalGeneration": "chunked attention",
    "Ernie4_5_MoeForCausalLM": "a softmax router with a bias",
    "FalconH1ForCausalLM": "Mamba beside attention",
    "Lfm2MoeForCausalLM": "short convolutions",
    "BloomForCausalLM": "ALiBi",
    "MiniCPM3ForCausalLM": "layers that pass on no residual",
    "Qwen3VLForConditionalGeneration": "first layers that must stay together",
    "DeepseekV32ForCausalLM": "sparse attention",
    "Mamba2ForCausalLM": "no pipeline in vLLM",
}
WANTED = "DeepseekV3 Kimi-K2 Glm4Moe Qwen3Next Qwen3_5† GptOss Llama4† MiniMaxM2 Gemma3† Mistral3†"


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE, ids=SAMPLE.values())
def test_an_architecture_does_as_the_table_says(tmp_path, name):
    verdict = sweep.check(name, tmp_path, (3,))
    assert verdict.kind == table.read()[table.short(name)][0], verdict


def test_the_table_has_no_fault_and_the_models_that_people_split_are_exact():
    results = {name: result for name, (result, _) in table.read().items()}
    assert not any(result.isupper() for result in results.values())
    assert list(results.values()).count("exact") >= 60
    assert {results[name] for name in WANTED.split()} == {"exact"}
