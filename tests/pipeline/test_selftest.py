import pytest

from p2p.pipeline.selftest import compare


def record(*choices):
    """Each choice is a token id, its logprob, and the logprob of the rival token 9."""
    return {
        "logprobs": [
            {"token_id": id_, "logprob": own, "top": [{"token_id": 9, "logprob": rival}]}
            for id_, own, rival in choices
        ]
    }


def test_equal_tokens_pass_and_report_the_largest_error():
    result = compare(record((1, -1.0, -2), (2, -1, -2)), record((1, -1.5, -2), (2, -1, -2)), "half")
    assert (result.passed, result.equal_tokens, result.logprob_error) == (True, 2, 0.5)


@pytest.mark.parametrize(
    ("token", "dtype", "passes"), [(9, "bfloat16", True), (9, "float32", False), (8, "half", False)]
)
def test_another_token_passes_only_where_rounding_explains_it(token, dtype, passes):
    unsplit = record((1, -1, -2), (2, -1.0, -1.1))
    assert compare(unsplit, record((1, -1, -2), (token, -1, -1)), dtype).passed == passes


def test_a_shorter_answer_fails():
    assert not compare(record((1, -1, -2), (2, -1, -2)), record((1, -1, -2)), "float32").passed
