"""`--activations int8` on a real ring."""

import pytest

from tests.support import reference
from tests.support.ranks import EXACT

PROMPTS = ["The capital of France is", "def add(a, b):", "Seven ships sailed north, and only " * 8]


@pytest.mark.slow
def test_three_stages_in_int8_stay_close_to_the_whole_model_but_not_equal(ranks, model):
    """Qwen3 sends the sum of its two tensors. Exact activations would differ by under 1e-4."""
    folder = model("qwen3")
    rows = [{"prompt": prompt, "max_tokens": 16, "logprobs": 0} for prompt in PROMPTS]
    ranks.run(3, ["--model", folder, "--activations", "int8"], *EXACT, *ranks.files(rows))
    errors = []
    for prompt, record in zip(PROMPTS, ranks.results(), strict=True):
        answer = record["token_ids"]
        exact = reference.logprobs(folder, reference.encode(folder, prompt) + answer)
        pairs = zip(record["logprobs"], exact[-len(answer) :], strict=True)
        errors += [abs(got["logprob"] - expected) for got, expected in pairs]
    assert 1e-3 < sum(errors) / len(errors) < 0.05
