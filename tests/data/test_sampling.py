import json
from pathlib import Path

import pytest

from p2p.data.sampling import KEYS, check_sampling
from p2p.errors import P2PError

SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "pattern": r"\p{L}+"}}}
WRAPPED = {"name": "person", "strict": True, "schema": SCHEMA}


def nested_schema(arrays):
    return {"items": nested_schema(arrays - 1)} if arrays else {"type": "string"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"max_completion_tokens": 5.0, "seed": None}, {"max_tokens": 5}),
        ({"max_new_tokens": 5, "max_tokens": 5}, {"max_tokens": 5}),
        ({"stop": "\n"}, {"stop": ["\n"]}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        (
            {"logprobs": False, "response_format": {"type": "text"}, "best_of": 1},
            {"logprobs": False},
        ),
        (
            {"temperature": "0.7", "n": "2", "logprobs": "1"},
            {"temperature": 0.7, "n": 2, "logprobs": 1},
        ),
        ({"logit_bias": {"17": -100}}, {"logit_bias": {17: -100.0}}),
        ({"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        (
            {"response_format": {"type": "json_object"}},
            {"structured_outputs": {"json_object": True}},
        ),
    ],
)
def test_spellings_become_vllms_and_pass_again(given, expected):
    assert repr(check_sampling(given, "here")) == repr(expected)
    assert check_sampling(expected, "here") == expected


@pytest.mark.parametrize(
    "given",
    [
        {"json_schema": SCHEMA},
        {"json_schema": WRAPPED},
        {"guided_json": json.dumps(SCHEMA)},
        {"guided_decoding": {"json": SCHEMA, "regex": None}},
        {"response_format": {"type": "json_schema", "json_schema": WRAPPED}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
    ],
)
def test_every_spelling_of_a_schema_gives_the_schema(given):
    assert check_sampling(given, "here") == {"structured_outputs": {"json": SCHEMA}}


def test_a_schema_may_nest_as_deep_as_vllm_allows():
    assert check_sampling({"json_schema": nested_schema(63)}, "here")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"temperature": "0,7"}, '"temperature" must be a number, not "0,7".'),
        ({"max_tokens": "1.000"}, "thousands"),
        ({"top_p": 0}, "greater than 0"),
        ({"max_tokens": True}, "a number"),
        ({"max_tokens": 1.5}, "an integer"),
        ({"seed": 2**63}, "less than"),
        ({"stop": ["a", ""]}, '"stop[1]" must have at least 1 character'),
        ({"stop": list("abcde")}, "VLLM_MAX_STOP_STRINGS=5"),
        ({"logit_bias": {"cat": 1}}, 'an integer, not "cat"'),
        ({"logprob_token_ids": [1], "logprobs": 2}, "disagree"),
        ({"prompt_logprob_start": 1}, 'needs "prompt_logprobs"'),
        ({"max_tokens": 5, "max_new_tokens": 6}, "disagree"),
        ({"json_schema": SCHEMA, "guided_regex": "a"}, "disagree"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regexp": "a"}}, 'Did you mean "regex"?'),
        ({"response_format": {"type": "json_schema"}}, 'a "json_schema" key'),
        ({"json_schema": "{"}, "a JSON schema"),
        ({"json_schema": {"type": "strng"}}, '"strng" cannot stand at "$.type"'),
        ({"json_schema": {"items": {"$ref": "other.json"}}}, "nothing is fetched"),
        ({"json_schema": nested_schema(64)}, "64 levels"),
        ({"num_beams": 4}, "not supported"),
    ],
)
def test_a_bad_value_is_named_with_its_place(given, cause):
    with pytest.raises(P2PError, match=r"^here: ") as caught:
        check_sampling(given, "here")
    assert cause in str(caught.value)


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual] == []


def test_vllms_variable_lifts_a_cap(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_STOP_STRINGS", "5")
    assert check_sampling({"stop": list("abcde")}, "here") == {"stop": list("abcde")}
