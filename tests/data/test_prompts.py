"""How a row becomes a request of generate.py."""

import math
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from p2p.data.prompts import Request, read_requests, requests_from_texts
from p2p.data.sampling import KEYS, misspelt
from p2p.errors import P2PError

HELLO = [{"role": "user", "content": "Hello"}]
rewrites_one_file = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def load(write, requests):
    return lambda content, name="p.jsonl", **options: requests(write(content, name), **options)


def test_requests_are_a_sequence_that_outlives_its_file(write):
    requests = read_requests(path := write([{"prompt": f"p{n}"} for n in range(3)]))
    path.write_text("")
    assert [each.prompt for each in requests] == ["p0", "p1", "p2"]
    assert (len(requests), requests[-1].id, requests[1:], requests.files) == (
        3,
        2,
        [requests[1], requests[2]],
        [path],
    )


def test_the_examples_load():
    paths = Path(__file__).parents[2].glob("examples/prompts.*")
    counts = {path.name: len(read_requests(path)) for path in paths}
    assert counts == {"prompts.jsonl": 5, "prompts.txt": 3}


def test_a_row_without_an_id_has_its_position(load):
    rows = [{"prompt": "a", "id": each} for each in ("7", None, 7.0)]
    assert [repr(request.id) for request in load(rows)] == ["'7'", "1", "7"]
    assert load(['"a"'] * 1001 + rows[:1])[-1].id == "7"


def test_a_duplicate_id_names_both_lines(write, refusal):
    message = refusal(write([{"prompt": "a", "id": 2}, {"prompt": "b"}, {"prompt": "c"}]))
    assert message.startswith("in.jsonl line 3: the id 2 is already that of in.jsonl line 1.")


def test_chat_turns_a_prompt_into_one_user_message(load):
    requests = load([{"prompt": "Hello"}, {"messages": HELLO}], chat=True)
    requests += requests_from_texts(["Hello"], chat=True)
    assert [(each.prompt, each.messages) for each in requests] == [(None, HELLO)] * 3


def test_texts_are_never_parsed():
    texts = ['{"prompt": "a"}', " two\nlines "]
    assert [request.prompt for request in requests_from_texts(texts)] == texts


@pytest.mark.parametrize("text", ["", "caf\udce9"], ids=["empty", "not UTF-8"])
def test_a_bad_text_is_named_by_its_place(text):
    with pytest.raises(P2PError, match=r"^prompt 2: "):
        requests_from_texts(["a", text])


@pytest.mark.parametrize(
    "row",
    [
        {"id": "a", "messages": HELLO, "max_tokens": 5, "prompt": None, "seed": None},
        {"id": "a", "prompt": HELLO, "max_tokens": 5},
        {"id": "a", "messages": [{"content": "Hello", "role": "User "}], "max_tokens": 5},
        {"id": "a", "messages": [HELLO[0] | {"name": None}], "sampling_params": {"max_tokens": 5}},
        {"custom_id": "a", "method": "POST", "body": {"messages": HELLO, "max_tokens": 5}},
    ],
)
def test_other_tools_rows_give_the_same_request(load, row):
    assert load([row]) == [Request("a", None, HELLO, {"max_tokens": 5}, "")]


def test_unrelated_columns_are_kept_and_named_once(load, caplog):
    names = ["idx", "step", "speed", "topic", "tool", "n_tokens", "prompt_id", "message", "post"]
    columns = dict.fromkeys(names, 1)
    assert misspelt(["num_completion_tokens", "completion_tokens", "sampling_rate", "tops"]) is None
    requests = load([{"prompt": "a", **columns}, {"prompt": "b", "score": math.nan}])
    assert [request.extra for request in requests] == [columns, {"score": None}]
    [warning] = caplog.messages
    assert all(f'"{name}"' in warning for name in [*names, "score"])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("temprature", "temperature"),
        ("Temperature ", "temperature"),
        ("max_tokesn", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("max_token", "max_tokens"),
        ("top-p", "top_p"),
        ("topk", "top_k"),
        ("stpo", "stop"),
        ("stops", "stop"),
        ("sampling_param", "sampling_params"),
    ],
)
def test_a_misspelt_key_gets_a_suggestion(write, refusal, typed, meant):
    assert f'Did you mean "{meant}"?' in refusal(write([{"prompt": "a", typed: 1}]))


def chat(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"id": 1, "promt": "a"}, 'no "prompt" or "messages" key (found "id", "promt").'),
        ({"question": "a", "\x1b[2J\x9b": 1}, '(found "question", "\\u001b[2J\\x9b")'),
        ({"messages": None}, '"messages" is null'),
        ({"prompt": "a", "messages": HELLO}, "both"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, 2]}, "must be a string"),
        ({"prompt": "a", "id": True}, '"id" must be'),
        ({"prompt": "a", "id": 1e17}, '"id" must be'),
        ({"prompt": "a", "temperature": math.inf}, "not Infinity"),
        ({"prompt": "a", "n": 1, "num_return_sequences": 2}, "disagree"),
        ({"prompt": "a", "sampling_params": {"colour": 2}}, "not a request value"),
        ({"messages": HELLO, "tools": [{}]}, "not supported"),
        ({"messages": []}, "one message or more"),
        ({"messages": ["a"]}, '"messages[0]" must be an object'),
        ({"messages": [{"from": "human", "value": "a"}]}, 'no "role" (found "from", "value")'),
        (chat("a", role="human"), '"messages[0].role" must be one of'),
        (chat(None), 'no "content"'),
        (chat(3), "a string or a list of parts"),
        (chat([{"type": "image_url", "image_url": {"url": "file:///a"}}]), "only text"),
        (chat([{"image_url": "file:///a"}]), "only text"),
        (chat([{"type": "text", "text": "a", "audio_url": "file:///a"}]), "only text"),
    ],
)
def test_a_bad_row_names_its_line_and_the_cause(load, row, cause):
    with pytest.raises(P2PError, match=r"^p\.jsonl line 2: ") as caught:
        load([{"prompt": "fine"}, row])
    assert cause in str(caught.value)


def test_data_that_looks_like_a_setting_stays_data_through_a_dry_run(load):
    [request] = load([{"text": "a", "prompt": "b", "seed": 1}], input_column="text")
    assert (request.sampling, request.extra) == ({}, {"prompt": "b", "seed": 1})
    [again] = load(request.to_json())
    assert (again.prompt, again.sampling, again.extra) == ("a", {}, {"metadata": request.extra})


def test_text_parts_and_tool_turns_pass(load):
    turns = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "4"},
    ]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    [request] = load([{"messages": [{"role": "user", "content": [parts[0], "b"]}, *turns]}])
    assert request.messages == [{"role": "user", "content": parts}, *turns]


texts = st.text(min_size=1, max_size=8)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "json", "schema", "role", "7"]), inner, max_size=3
        )
    ),
    max_leaves=5,
)
own_values = st.fixed_dictionaries(
    {},
    optional={
        "max_new_tokens": st.integers(1, 99),
        "temperature": st.floats(0, 2),
        "stop": texts,
        "logprobs": st.booleans(),
        "logit_bias": st.just({"5": -1}),
        "guided_choice": st.lists(texts, min_size=1, max_size=2),
        "metadata": anything,
    },
)


@rewrites_one_file
@given(st.lists(st.tuples(texts, own_values), min_size=1, max_size=3), st.booleans())
def test_dry_run_lines_read_back_as_the_same_requests(load, rows, chat):
    requests = load([{"prompt": text, **own} for text, own in rows], chat=chat)
    printed = "\n".join(request.to_json() for request in requests)
    assert len(printed.splitlines()) == len(rows)
    assert load(printed, "p", chat=chat) == requests


@settings(rewrites_one_file, max_examples=15)
@given(anything)
def test_any_value_under_any_key_gives_a_request_or_an_error_with_the_line(load, value):
    for key in ("id", "prompt", "messages", "sampling_params", *KEYS):
        row = {key: value} if key == "messages" else {"prompt": "a", key: value}
        try:
            requests = load([row])
        except P2PError as error:
            assert str(error).startswith("p.jsonl line 1: ")
        else:
            assert load(requests[0].to_json()) == requests
