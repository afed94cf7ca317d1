"""The sampling table against vLLM's own classes."""

import dataclasses
import importlib
import itertools
import json
import math

import pytest

from p2p.data import fields, sampling
from p2p.errors import P2PError

NUMBERS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"]
COUNTS = ["n", "top_k", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"]


@pytest.fixture(scope="module")
def vllm():
    return importlib.import_module("vllm.sampling_params")


def build(vllm, values):
    classes = {
        "structured_outputs": vllm.StructuredOutputsParams,
        "repetition_detection": vllm.RepetitionDetectionParams,
    }
    built = {key: classes[key](**values[key]) for key in classes.keys() & values.keys()}
    return vllm.SamplingParams(**values | built)


def passes(error, function, *args):
    try:
        function(*args)
    except error:
        return False
    return True


def edge_cases():
    edges = [-2.01, -2, -0.01, 0, 0.01, 1, 1.01, 2, 2.01, math.inf, math.nan]
    for key, value in itertools.product([*NUMBERS, "repetition_penalty"], edges):
        yield {key: value}
    for key in [*COUNTS, "thinking_token_budget", "stream_interval", "seed"]:
        yield from ({key: value} for value in range(-2, 3))
    for key, (_, cap) in sampling.CAPS.items():
        for count in (cap, cap + 1):
            ids = list(range(count))
            yield {key: {"n": count, "stop_token_ids": ids}.get(key, list(map(str, ids)))}
    for sizes in itertools.product(range(3), repeat=3):
        keys = ("min_pattern_size", "max_pattern_size", "min_count")
        yield {"repetition_detection": dict(zip(keys, sizes, strict=True))}
    yield from ({"n": 2, "temperature": each} for each in (0, 0.01))
    yield from ({"min_tokens": each, "max_tokens": 5} for each in (5, 6))
    yield from ({"stop": "a", "detokenize": each} for each in (True, False))
    yield from ({key: [""]} for key in ("stop", "bad_words"))
    yield from ({"extra_args": {"a": [each]}} for each in (2**64 - 1, 2**64))
    for constraints in ({}, {"regex": "a"}, {"regex": "a", "json_object": True}):
        yield {"structured_outputs": constraints}


def test_every_field_of_vllm_is_taken_or_refused_by_name(vllm):
    theirs = {name for name in vllm.SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert theirs - sampling.UNSUPPORTED.keys() == fields.SAMPLING.keys()
    constraints = {f.name for f in dataclasses.fields(vllm.StructuredOutputsParams) if f.init}
    assert constraints == {f.name for f in dataclasses.fields(fields.StructuredOutputs)}


def test_the_limits_are_vllms(vllm):
    assert all(getattr(vllm.envs, variable) == cap for variable, cap in sampling.CAPS.values())
    assert sampling.GREEDY_BELOW == vllm._SAMPLING_EPS
    assert sampling.MAX_LOGPROB_TOKEN_IDS == vllm.MAX_LOGPROB_TOKEN_IDS
    assert fields.MAX_SCHEMA_DEPTH == vllm.MAX_STRUCTURED_OUTPUT_JSON_NESTING


def test_the_table_and_vllm_agree_at_the_edges_of_every_range(vllm):
    for values in edge_cases():
        ours = passes(P2PError, sampling.check_sampling, values, "here")
        assert ours == passes((ValueError, vllm.VLLMValidationError), build, vllm, values), values
        if ours:
            assert build(vllm, sampling.check_sampling(values, "here")) == build(vllm, values)


def test_the_switches_are_the_fields_that_vllm_types_as_bool(vllm):
    types = vllm.SamplingParams.__annotations__
    theirs = {name for name in fields.SAMPLING if types[name] in (bool, bool | None)}
    assert theirs == {name for name, kind in fields.SAMPLING.items() if kind is bool}


@pytest.fixture(scope="module")
def apis():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    return {"/chat/completions": ChatCompletionRequest, "/completions": CompletionRequest}


def test_we_know_which_keys_vllms_server_takes(apis):
    theirs = {name for api in apis.values() for name in api.model_fields} - {"prompt", "messages"}
    ours = {*fields.SAMPLING, *fields.TEMPLATE, *sampling.SERVER_ONLY, *sampling.SERVER_KEYS}
    ours |= {*sampling.NEVER_SENT, "max_completion_tokens", "top_logprobs", "response_format"}
    assert theirs == ours - sampling.ENGINE_ONLY


@pytest.mark.parametrize(
    "prompt", ["Hi", [{"role": "user", "content": "Hi"}]], ids=["text", "chat"]
)
def test_vllms_server_samples_as_generate_does(prompt, vllm, apis, write, read, requests):
    schema = {"type": "object"}
    spellings = [
        {"guided_choice": ["red", "blue"], "sampling": {"top_k": 3}},
        {"json_schema": schema, "stop_sequences": "x", "min_new_tokens": 2},
        {"response_format": {"type": "json_object", "schema": schema}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        },
        {"logprobs": 0, "logit_bias": {"5": -1000}, "num_return_sequences": 2},
        {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": True},
        {"logprob_token_ids": [4, 5]},
    ]
    path = write([{"prompt": prompt, **own} for own in spellings])
    for row, request in zip(read(path, server="own"), requests(path), strict=True):
        served = apis[row.path].model_validate_json(json.dumps(row.body)).to_sampling_params(16, {})
        local = build(vllm, request.sampling)
        for name in request.sampling:
            assert getattr(served, name) == getattr(local, name), row.body
