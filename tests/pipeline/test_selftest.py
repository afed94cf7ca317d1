import shutil

import pytest

from p2p.cli.selftest.comparison import ROWS, compare, tolerance
from p2p.settings import Settings

NARROW, WIDE = tolerance(Settings()), tolerance(Settings(dtype="float32"))


def record(*choices):
    """Each choice is a token id, its logprob, and the logprob of the rival token 9."""
    return {
        "logprobs": [
            {"token_id": id_, "logprob": own, "top": [{"token_id": 9, "logprob": rival}]}
            for id_, own, rival in choices
        ]
    }


@pytest.mark.parametrize(
    ("logprob", "verdict"), [(-1.4, "equal"), (-3, "DIFFERENT"), (float("nan"), "DIFFERENT")]
)
def test_equal_tokens_pass_only_if_their_logprobs_are_close(logprob, verdict):
    unsplit, split = record((1, -1, -4), (2, -1, -4)), record((1, logprob, -4), (2, -1, -4))
    assert compare(unsplit, split, NARROW).verdict == verdict


@pytest.mark.parametrize(
    ("token", "allowed", "verdict"),
    [(9, NARROW, "near-tie"), (9, WIDE, "DIFFERENT"), (8, NARROW, "DIFFERENT")],
)
def test_another_token_passes_only_where_rounding_explains_it(token, allowed, verdict):
    unsplit, split = record((1, -1, -2), (2, -1.0, -1.1)), record((1, -1, -2), (token, -1, -1.1))
    assert compare(unsplit, split, allowed).verdict == verdict


def test_a_shorter_answer_fails():
    shorter = compare(record((1, -1, -2), (2, -1, -2)), record((1, -1, -2)), WIDE)
    assert shorter.verdict == "DIFFERENT"


def test_the_tolerance_follows_the_narrowest_type_in_use():
    assert tolerance(Settings(engine_args={"dtype": "float32"})) == WIDE < NARROW
    assert tolerance(Settings(dtype="float32", activations="int8")) == NARROW


@pytest.mark.slow
def test_in_bfloat16_other_rounding_passes_and_a_cut_that_loses_a_layer_fails(ranks, smol):
    from safetensors.torch import load_file, save_file

    lossy = shutil.copytree(smol, ranks.folder / "lossy")
    weights = load_file(smol / "model.safetensors")
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.15.{name}.weight"].zero_()
    save_file(weights, lossy / "model.safetensors")

    def answers(name, stages, model, *flags):
        ranks.run(stages, ["--model", model], *flags, *ranks.files(ROWS, name))
        return ranks.results(name)

    unsplit = answers("unsplit", 1, smol, "--dtype=bfloat16")

    def compared(*run):
        return [compare(*pair, NARROW) for pair in zip(unsplit, answers(*run), strict=True)]

    # The CPU's kernels round alike in any batch. A GPU's do not, and float32 stands in for that.
    rounded = compared("rounded", 2, smol, "--dtype=float32")
    assert all(each.logprob_error > 0.01 and each.verdict != "DIFFERENT" for each in rounded)
    wrong = compared("wrong", 2, lossy, "--dtype=bfloat16", "--layers=15,15")
    assert [each.verdict for each in wrong].count("DIFFERENT") >= 6


@pytest.mark.slow
def test_the_command_compares_the_default_type_and_then_float32(ranks, model):
    selftest = ranks.start("selftest", "--model", model("llama"), script=None, cold=True)
    default, wide = selftest.succeeds().printed.split("\ndtype     ")[1:]
    assert default.startswith("auto, with a tolerance of 0.25") and "DIFFERENT" not in default
    assert wide.startswith("float32") and wide.count("32 of 32") == 8
    assert "passed: 2 stages give the unsplit output" in wide
