"""The real OpenAI client against a ring of two."""

import asyncio
import json

import jsonschema
import openai
import pytest

from p2p.serve.refusals import MAX_BODY_BYTES
from tests.support import reference
from tests.support.serving import eventually

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lyon"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


def chat(server, messages=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return server.client.chat.completions.create(model="smol", messages=messages, **options)


def complete(server, prompt, **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return server.client.completions.create(model="smol", prompt=prompt, **options)


def text_of(smol, token_ids):
    return reference.load(smol)[1].decode(token_ids, skip_special_tokens=True)


def test_the_model_is_listed_under_the_name_that_vllms_flag_gave(server):
    [model] = server.client.models.list().data
    assert (model.id, model.max_model_len) == ("smol", 1024)
    assert server.url.startswith("http://127.0.0.1:")
    assert server.health().status_code == 200
    assert server.request("GET", "/health_generate").status_code == 200


def test_a_chat_answer_is_the_unsplit_models_and_ends_where_the_model_does(server, smol):
    answer = chat(server, max_tokens=30)
    expected = reference.greedy(smol, QUESTION, 30)
    assert answer.choices[0].message.content == text_of(smol, expected)
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.completion_tokens == len(expected)


def test_a_stream_adds_up_to_the_whole_answer(server):
    chunks = list(chat(server, stream=True, stream_options={"include_usage": True}))
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks[:-1]]
    assert "".join(pieces) == chat(server).choices[0].message.content
    assert sum(map(bool, pieces)) > 1
    assert chunks[-1].usage.completion_tokens == 8


def test_a_character_whose_bytes_span_tokens_is_streamed_whole(server):
    choice = {"structured_outputs": {"choice": ["東京🙂é"]}}
    chunks = complete(server, "Say", max_tokens=30, stream=True, extra_body=choice)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "東京🙂é"


def test_seeded_completions_repeat_and_differ_from_each_other(server):
    first, second = (complete(server, "Once", n=4, seed=3, temperature=1) for _ in range(2))
    texts = [choice.text for choice in first.choices]
    assert texts == [choice.text for choice in second.choices]
    assert len(set(texts)) == 4


def test_logprobs_are_the_unsplit_models(server, smol):
    prompt = "The capital of France is"
    found = complete(server, prompt, logprobs=7, echo=True).choices[0].logprobs
    token_ids = reference.encode(smol, prompt) + reference.greedy(smol, prompt, 8)
    assert found.token_logprobs[1:] == pytest.approx(reference.logprobs(smol, token_ids), abs=1e-3)
    entries = chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 8
    with pytest.raises(openai.BadRequestError, match="7"):
        complete(server, prompt, logprobs=8)


def test_a_stop_string_ends_the_answer_before_it(server):
    [choice] = complete(server, "1, 2, 3, 4,", stop=["7"], max_tokens=30).choices
    assert (choice.text, choice.finish_reason) == (" 5, 6, ", "stop")


def test_a_json_schema_is_obeyed(server):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    for choice in chat(server, response_format=form, max_tokens=60, temperature=1, n=3).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_guided_choice_is_obeyed_as_it_was_by_earlier_vllms(server):
    answer = chat(server, extra_body={"guided_choice": ["red", "blue"]})
    assert answer.choices[0].message.content in ("red", "blue")
    assert answer.system_fingerprint.startswith("p2p-")
    for bad in ({"guided_regex": 5}, {"guided_regex": "a", "guided_choice": ["b"]}):
        with pytest.raises(openai.BadRequestError, match="guided_"):
            complete(server, "a", extra_body=bad)


def test_a_forced_tool_call_has_valid_arguments(server):
    tool = {"type": "function", "function": {"name": "visit", "parameters": SCHEMA, "strict": True}}
    forced = {"type": "function", "function": {"name": "visit"}}
    answer = chat(server, tools=[tool], tool_choice=forced, max_tokens=60)
    [call] = answer.choices[0].message.tool_calls
    assert call.function.name == "visit"
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_100_requests_at_once_each_get_their_own_answer(server, smol):
    prompts = [f"{number % 7} and" for number in range(100)]

    async def ask_all():
        async with openai.AsyncOpenAI(**server.options) as client:
            ask = client.completions.create
            asked = (ask(model="smol", prompt=p, max_tokens=4, temperature=0) for p in prompts)
            return await asyncio.gather(*asked)

    answers = [answer.choices[0].text for answer in asyncio.run(ask_all())]
    assert answers == [text_of(smol, reference.greedy(smol, prompt, 4)) for prompt in prompts]


def test_a_client_that_hangs_up_frees_its_request_on_every_stage(server):
    def held():
        return [(s["requests"], s["kv_used_bytes"] > 0) for s in server.status()["stages"]]

    long = {"max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with complete(server, "Count: 1", stream=True, **long) as stream:
        next(stream)
        eventually(lambda: held() == [(1, True)] * 2)
        before = server.status()["generated_tokens"]
    eventually(lambda: held() == [(0, False)] * 2)
    assert server.status()["generated_tokens"] - before < 500


def test_images_embeddings_and_adapters_are_refused(server):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError):
        chat(server, [{"role": "user", "content": [picture]}])
    with pytest.raises(openai.BadRequestError, match="no embeddings"):
        server.client.embeddings.create(model="smol", input="rain")
    with pytest.raises(openai.NotFoundError, match="an-adapter"):
        server.client.completions.create(model="an-adapter", prompt="rain")
    with pytest.raises(openai.BadRequestError, match="1024"):
        complete(server, "rain " * 2000)


@pytest.mark.parametrize("path", ["/v1/completions", "/invocations", "/tokenize", "/ring/status"])
@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_the_key_guards_every_route_that_reads_or_runs_anything(server, path, headers):
    answer = server.request("POST", path, headers=headers, json={"prompt": "rain"})
    assert answer.status_code == 401


@pytest.mark.parametrize("foreign", [{"Host": "other.test"}, {"Origin": "https://other.test"}])
def test_even_a_preflight_is_refused_to_a_foreign_name_or_site(server, foreign):
    asking = {"Origin": "http://friend.test", "Access-Control-Request-Method": "POST"}
    assert server.request("OPTIONS", "/v1/completions", headers=asking).status_code == 200
    assert server.request("OPTIONS", "/v1/completions", headers=asking | foreign).status_code == 403


@pytest.mark.parametrize("in_chunks", [False, True])
def test_an_oversized_request_is_refused(server, in_chunks):
    body = b" " * (MAX_BODY_BYTES + 1)
    headers = {"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"}
    content = iter([body]) if in_chunks else body
    answer = server.request("POST", "/v1/completions", headers=headers, content=content)
    assert answer.status_code == 413


def test_logs_hold_no_key_no_prompt_and_no_traceback(server):
    complete(server, "a private matter")
    for rank in server.ranks:
        for text in (server.key, "a private matter", "Traceback"):
            assert text not in rank.log + rank.printed
