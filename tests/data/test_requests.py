import pytest

from p2p.data.checks import check
from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError

HI = [{"role": "user", "content": "hi"}]


def line(custom_id="a", url="/v1/chat/completions", method="POST", **body):
    return {"custom_id": custom_id, "method": method, "url": url, "body": body}


def test_a_batch_line_goes_over_the_defaults_with_our_model_and_no_stream(write, read):
    own = {"model": "gpt", "stream": True, "stream_options": {}, "temperature": None, "top_p": 0.5}
    lines = [
        line(messages=HI, max_completion_tokens=5, extra_body={"top_k": 1}, **own),
        line("b", "/v1/completions", prompt=[1, 2], max_completion_tokens=6),
        line("c", messages=HI),
    ]
    defaults = {"max_tokens": 9, "temperature": 0, "top_p": 1, "extra_body": {"top_k": 7}}
    rows = read(write(lines), request_values=defaults | {"stream": True})
    base = {"model": "m", "temperature": 0, "top_p": 1, "top_k": 7}
    first = {"messages": HI, "max_completion_tokens": 5, "top_p": 0.5, "top_k": 1}
    assert [(row.id, row.path, row.body) for row in rows] == [
        ("a", "/chat/completions", base | first),
        ("b", "/completions", base | {"prompt": [1, 2], "max_tokens": 6}),
        ("c", "/chat/completions", base | {"messages": HI, "max_tokens": 9}),
    ]


def test_the_api_is_told_from_the_row_unless_it_is_named(write, read):
    path = write([{"prompt": "hi"}, {"prompt": HI}, {"messages": HI}])
    assert [row.path for row in read(path)] == ["/completions", *["/chat/completions"] * 2]
    assert [row.body["messages"] for row in read(path, api="chat-completion")] == [HI] * 3
    assert "need the chat-completion API" in read(path, api="completion")[1].problem


def test_columns_are_request_values_only_while_the_input_column_is_not_named(write, read):
    row = {"prompt": "a", "seed": 3, "max_new_tokens": 4, "guided_choice": ["x"], "answer": 1}
    path = write([row | {"sampling_params": {"top_k": 2}}])
    always = {"model": "m", "prompt": "a", "top_k": 2}
    values = {"seed": 3, "max_tokens": 4, "structured_outputs": {"choice": ["x"]}}
    assert read(path, server="own")[0].body == always | values
    assert read(path, input_column="prompt")[0].body == always


@pytest.mark.parametrize("group", ["sampling", "sampling_params", "extra_body"])
def test_a_group_of_values_means_the_same_to_both_commands(group, write, read, requests):
    path = write([{"prompt": "Hi", group: {"max_new_tokens": 3}}])
    assert read(path)[0].body == {"model": "m", "prompt": "Hi", "max_tokens": 3}
    assert requests(path)[0].sampling == {"max_tokens": 3}


def test_a_spelling_that_vllm_ignores_is_translated_wherever_it_stands(write, read):
    choice = {"guided_choice": ["red", "blue"]}
    meant = {"model": "m", "messages": HI, "structured_outputs": {"choice": ["red", "blue"]}}
    for row, defaults in [
        ({"messages": HI}, {"extra_body": choice}),
        ({"messages": HI, **choice}, {"response_format": {"type": "json_object"}}),
        (line(messages=HI, **choice), {}),
    ]:
        assert read(write([row]), request_values=defaults, server="own")[0].body == meant
        assert read(write([row]), request_values=defaults)[0].body == meant | choice


@pytest.mark.parametrize("server", ["own", "other"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temprature": 0}, '"temprature" is not a request value. Did you mean "temperature"?'),
        ({"extra_body": {"topk": 1}}, 'Did you mean "top_k"?'),
        ({"top_p": 5}, '"top_p" must be less than or equal to 1, not 5.'),
        ({"max_tokens": -3}, '"max_tokens" must be greater than or equal to 0, not -3.'),
    ],
)
def test_a_bad_default_is_refused_at_once(server, values, message, write):
    with pytest.raises(P2PError) as caught:
        check(Data(str(write(['"a"'])), "m", request_values=values, server=server), None, None)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "values",
    [
        {"regex": "a+", "ebnf": "root ::= 'a'", "stop_regex": "b", "no_stop_trim": True},
        {"top_a": 0.1, "min_keep": 1, "repeat_penalty": 1.1, "n_probs": 2, "best_of": 2},
        {"temperature": 5, "stop": list("abcde")},
        {"n": 2, "temperature": 0},
        {"response_format": {"type": "grammar", "grammar": "a"}},
        {"enable_thinking": False},
        {"detokenize": False},
    ],
)
def test_only_another_server_gets_what_vllm_would_ignore_or_refuse(values, write, read):
    path = write(['"a"'])
    [row] = read(path, request_values={"extra_body": values})
    assert row.body == {"model": "m", "prompt": "a", **values}
    with pytest.raises(P2PError, match="the request values: "):
        read(path, request_values={"extra_body": values}, server="own")


def test_logprobs_are_asked_for_as_each_api_spells_it(write, read):
    spellings = [{"logprobs": 2}, {"logprobs": True, "top_logprobs": 2}, {"logprobs": "2"}]
    rows = read(
        write([each | own for own in spellings for each in ({"prompt": "a"}, {"prompt": HI})])
    )
    found = [repr((row.body["logprobs"], row.body.get("top_logprobs"))) for row in rows]
    assert found == ["(2, None)", "(True, 2)"] * 3
    [row] = read(write([{"prompt": "a", "logprobs": False}]), request_values={"logprobs": 2})
    assert "logprobs" not in row.body


def test_every_openai_message_shape_passes_unchanged(write, read):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = [
        {"role": "developer", "content": ""},
        {"role": "user", "name": "a", "content": [{"type": "text", "text": "What?"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
        {"role": "assistant", "refusal": "No."},
    ]
    assert read(write([{"messages": chat}]))[0].body["messages"] == chat


def test_a_prefill_asks_for_no_new_turn(write, read):
    path = write([{"messages": [*HI, {"role": "assistant", "content": "Well,"}]}])
    [row] = read(path, request_values={"extra_body": {"continue_final_message": True}})
    assert (row.body["continue_final_message"], row.body["add_generation_prompt"]) == (True, False)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (line(messages=None), '"body" has no "messages"'),
        (line(messages=[]), "one message or more"),
        (line(messages=["hi"]), '"messages[0]" must be an object'),
        (line(messages=[{"from": "human", "value": "hi"}]), 'no "role" (found "from", "value")'),
        (line(messages=[{"role": "user", "content": None}]), 'has no "content"'),
        (line(messages=[{"role": "user", "content": 5}]), "a string or a list of parts"),
        (line(url="/v1/moderations", input="a"), '"url" must be'),
        (line(url="http://elsewhere/v1/completions", prompt="a"), '"url" must be'),
        (line(method="GET", messages=HI), '"method" must be "POST"'),
        (line(messages=HI, extra_body=1), '"extra_body" must be an object'),
        ({"custom_id": "a", "messages": None}, '"messages" is null'),
        ({"custom_id": "a", "prompt": float("nan")}, '"prompt" is null'),
        ({"custom_id": "a", "prompt": ""}, "is empty"),
        ({"custom_id": "a", "prompt": 5}, "must be text"),
        ({"custom_id": "a", "promt": "a"}, 'found "custom_id", "promt"'),
        ({"custom_id": "a", "prompt": "a", "messages": HI}, "Name one as the input column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_makes_no_request_keeps_its_id(row, problem, write, read):
    bad, good = read(write([row, line("b", messages=HI)]))
    assert (bad.id, bad.body, good.problem) == ("a", None, None)
    assert problem in bad.problem


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r'no "prompt" or "messages" column \(found "uid", "question"\)'),
        ({"input_column": "Questoin"}, 'no input column "Questoin". Did you mean "question"'),
        ({"input_column": "question", "id_column": "id"}, 'Did you mean "uid"'),
        ({"input_column": "question", "request_values": {"prompt": "a"}}, "comes from each row"),
        ({"input_column": "question", "num_samples": 0}, "at least 1"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, message, write):
    with pytest.raises(P2PError, match=message):
        Rows(Data(str(write([{"uid": 1, "question": "a"}])), "m", **settings))


@pytest.mark.parametrize(
    ("stored", "ids"),
    [
        ([5, 3.0, None, True, 1.5, ""], [5, 3, 2, None, None, None]),
        ([1, "1", "b", 2], ["1", None, "b", "2"]),
        ([2**70, 1], [str(2**70), "1"]),
    ],
)
def test_all_ids_have_one_type(stored, ids, write):
    rows = Rows(Data(str(write([{"id": each, "prompt": "a"} for each in stored])), "m"))
    assert [row.id for row in rows.requests()] == ids
    assert rows.id_type is type(ids[0])


def test_a_row_without_an_id_has_its_position_unless_ids_are_required(write, read):
    assert [row.id for row in read(write([{"prompt": "a"}, "", "{", '"c"']))] == [0, 1, 2]
    path = write([{"id": "x", "prompt": "a"}, {"prompt": "b"}])
    assert [row.id for row in read(path)] == ["x", "1"]
    assert [row.id for row in read(path, id_column="id")] == ["x", None]


def test_a_repeated_id_is_found_across_parts(write):
    rows = Rows(Data(str(write([line(name, messages=HI) for name in "abcbab"])), "m"))
    found = [row for part in range(6) for row in rows.requests([part])]
    assert [row.id for row in found] == ["a", "b", "c", None, None, None]
    assert [row.problem.split(".jsonl ")[1][:6] for row in found[3:]] == [
        f"line {number}" for number in (2, 1, 2)
    ]
