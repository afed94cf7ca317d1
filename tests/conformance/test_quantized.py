"""A quantized checkpoint, split or not, gives the tokens of the weights that it stands for."""

import json

import pytest

from tests.conformance import sweep, tiny
from tests.support.ranks import Ranks

DENSE, MIXTURE, LATENT = "LlamaForCausalLM", "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM"
EVERYDAY = [(DENSE, "awq"), (LATENT, "fp8-block")]
OTHERS = [
    *((DENSE, scheme) for scheme in ("gptq-8", "fp8", "w4a16-zeros")),
    *((MIXTURE, s) for s in ("awq-unlisted", "gptq", "fp8", "fp8-channel", "w4a16-zeros", "w8a8")),
    (LATENT, "w4a16"),
    ("GptOssForCausalLM", "mxfp4"),
]


@pytest.mark.parametrize(
    ("name", "scheme"), EVERYDAY + [pytest.param(*case, marks=pytest.mark.slow) for case in OTHERS]
)
def test_split_and_unsplit_agree_with_the_dequantized_model(tmp_path, name, scheme):
    from tests.support.quantized import quantize

    # Blocks must not span two of the matrices that vLLM joins.
    sizes = {"qk_rope_head_dim": 32, "head_dim": 32, "qk_head_dim": 64} if name == LATENT else {}
    tiny.build(name, plain := tmp_path / "plain", **sizes)
    packed = quantize(plain, tmp_path / "packed", scheme)
    tiny.save_answers(tiny.model_class(name).from_pretrained(plain), plain)
    expected = json.loads((plain / tiny.EXPECTED).read_text())
    with Ranks(tmp_path) as ranks:
        assert [sweep.generate(ranks, packed, stages) for stages in (1, 2)] == [expected] * 2
