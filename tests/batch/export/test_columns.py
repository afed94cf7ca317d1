"""What an export makes of each kind of response."""

import json

import datasets
import duckdb
import pyarrow as pa

from tests.support.ranks import ROOT

CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def answering(*choices, **others):
    usage = {"prompt_tokens": 3, "completion_tokens": 7}
    return "[body]" + json.dumps({"choices": choices, "usage": usage, **others})


def said(index, content, finish_reason="stop", **message):
    message = {"role": "assistant", "content": content, **message}
    return {"index": index, "message": message, "finish_reason": finish_reason}


def column(rows, name):
    return [row[name] for row in rows]


def test_every_choice_is_a_row_or_an_item_of_lists(either, export):
    three = answering(
        said(2, "c") | {"token_ids": [7]},
        said(0, "a") | {"token_ids": [1, 2, 3, 4]},
        said(1, "b", "length") | {"token_ids": [5, 6]},
    )
    either.write([three, "[status 400]", answering(said(0, "d")), answering(*[said(0, "e")] * 2)])
    either.batch()
    for rows in (export.table().to_pylist(), export.lines()):
        assert column(rows, "row_index") == [0, 0, 0, 1, 2, 3, 3]
        assert column(rows, "id") == column(rows, "row_id")
        assert column(rows, "choice_index") == [0, 1, 2, None, 0, 0, 1]
        assert column(rows, "response_text") == ["a", "b", "c", None, "d", "e", "e"]
        assert column(rows, "finish_reason")[:4] == ["stop", "length", "stop", None]
        assert column(rows, "completion_tokens") == [4, 2, 1, None, 7, None, None]
        assert [bool(each) for each in column(rows, "response")] == [1, 0, 0, 0, 1, 1, 0]
        assert [bool(each) for each in column(rows, "error")] == [0, 0, 0, 1, 0, 0, 0]
    assert "3 answered and 1 failed" in export.said

    for rows in (export.table("--choices", "lists").to_pylist(), export.lines("--choices=lists")):
        assert column(rows, "response_text") == [["a", "b", "c"], None, ["d"], ["e", "e"]]
        assert rows[0]["response_token_ids"] == [[1, 2, 3, 4], [5, 6], [7]]
        assert column(rows, "completion_tokens") == [7, None, 7, 7]
    rows = export.lines("--choices", "first")
    assert column(rows, "response_text") == ["a", None, "d", "e"]
    assert len(rows[0]["response"]["choices"]) == 3 and rows[0]["completion_tokens"] == 7


def test_reasoning_stands_apart_from_the_answer_and_tool_calls_are_typed(either, export):
    either.write(
        [
            answering(said(0, "<think>\nhm\n</think>\n\n4")),
            answering(said(0, "4", reasoning="hm")),
            answering(said(0, "4", reasoning="", reasoning_content="hm")),
            answering(said(0, "<think>hm", "length")),
            answering({"text": "hm [BEGIN FINAL RESPONSE] 4 [END FINAL RESPONSE]"}),
            answering(said(0, " a < b ")),
            answering(said(0, None, "tool_calls", tool_calls=[CALL])),
        ]
    )
    either.batch()
    table = export.table()
    assert table["response_reasoning"].to_pylist() == ["hm"] * 5 + [None] * 2
    assert table["response_answer"].to_pylist() == ["4", "4", "4", "", "4", " a < b ", None]
    assert table["response_text"][0].as_py() == "<think>\nhm\n</think>\n\n4"
    assert table["response_tool_calls"].to_pylist() == [None] * 6 + [[CALL]]


def test_both_apis_give_token_ids_and_logprobs_the_same_types(either, export):
    tops = [{"token": "4", "logprob": -0.5}, {"token": "5", "logprob": -1.0}]
    content = [tops[0] | {"bytes": [52], "top_logprobs": [top | {"bytes": [1]} for top in tops]}]
    chat = said(0, "4") | {"token_ids": [9], "logprobs": {"content": content}}
    logprobs = {"tokens": ["4"], "token_logprobs": [-0.5], "top_logprobs": [{"4": -0.5, "5": -1.0}]}
    plain = {"text": "4", "token_ids": [9], "prompt_token_ids": [1, 2], "logprobs": logprobs}
    either.write([answering(chat, prompt_token_ids=[1, 2]), answering(plain, mine={"a": 1}), "x"])
    either.batch()
    expected = {
        "prompt_token_ids": [1, 2],
        "response_token_ids": [9],
        "response_token_texts": ["4"],
        "response_logprobs": [-0.5],
        "response_top_logprobs": [tops],
    }
    table = export.table()
    assert table.select([*expected]).to_pylist() == [expected, expected, dict.fromkeys(expected)]
    whole = json.loads(table["response"][1].as_py())
    assert whole["mine"] == {"a": 1} and whole["choices"][0]["logprobs"].items() >= logprobs.items()


def test_the_whole_response_reads_back_as_it_was_stored(either, export):
    tokens = [{"token": '"\\', "bytes": [], "logprob": -1e-7}, {"token": "", "logprob": -9999.0}]
    odd = said(0, "a\nb\x00\x1f\x7f é \U0001f600", tool_calls=[CALL])
    either.write([answering(odd | {"logprobs": {"content": tokens}}), '[status 400] "', "plain"])
    either.batch()
    stored = [(result.response, result.error) for result in either.results()]
    assert [(row["response"], row["error"]) for row in export.lines()] == stored


def test_a_response_of_another_shape_spoils_no_other_row(either, export):
    odd = {"index": "first", "message": {"content": [{"text": "hi"}]}, "token_ids": "12"}
    either.write([answering(odd | {"logprobs": {"tokens": 5}}), "fine"])
    either.batch()
    rows = export.lines()
    assert column(rows, "response_text") == [None, "echo: fine"]
    assert rows[0]["response_token_ids"] is rows[0]["response_token_texts"] is None
    assert rows[0]["response"]["choices"][0]["message"]["content"] == [{"text": "hi"}]


def test_embeddings_are_lists_of_one_size(either, export):
    inputs = ["one", "[status 400]", ["two", "three words here"]]
    lines = [
        {"custom_id": f"e{number}", "url": "/v1/embeddings", "body": {"input": each}}
        for number, each in enumerate(inputs)
    ]
    either.input.write_text("".join(json.dumps(line) + "\n" for line in lines))
    either.batch()
    first, _, pair = (result.response and result.response["data"] for result in either.results())
    vectors = [first[0]["embedding"], None, *(item["embedding"] for item in pair)]
    kind = pa.list_(pa.float32(), len(vectors[0]))

    table = export.table("--without-input")
    assert table["embedding"].type == kind
    assert table["embedding"].to_pylist() == pa.array(vectors, kind).to_pylist()
    assert table["row_id"].to_pylist() == ["e0", "e1", "e2", "e2"]
    assert not {"response", "response_text", "body"} & {*table.column_names}
    assert export.table("--choices", "lists")["embedding"].type == pa.list_(kind)


def test_what_a_function_of_several_turns_returns_is_typed(either, export):
    either.write(["a", "bb"])
    (either.folder / "udf.py").write_text(
        "async def twice(row, ask):\n"
        "    await ask(row['prompt'])\n"
        "    await ask('again')\n"
        "    return {'size': len(row['prompt']), 'tags': ['x']}\n"
    )
    either.batch("--udf", "udf.py:twice")
    for rows in (export.table().to_pylist(), export.lines()):
        assert column(rows, "function_output") == [{"size": n, "tags": ["x"]} for n in (1, 2)]
        asked = [turn["request"]["messages"][0]["content"] for turn in rows[1]["turns"]]
        assert asked == ["bb", "again"]
        assert column(rows, "response_text") == ["echo: again"] * 2


def test_the_joins_in_the_docs_work_as_written(rig, export, monkeypatch):
    rows = [{"id": 10 + n, "prompt": f"q{n}", "gold": n} for n in range(20)]
    rig.input = rig.folder / "rows.jsonl"
    rig.input.write_text("".join(json.dumps(row) + "\n" for row in rows))
    rig.batch("--n", 2, "--num-samples", 5)
    assert "gold" not in export.table("--without-input").column_names

    page = (ROOT / "docs/batch.md").read_text().splitlines()
    [sql] = [line for line in page if line.startswith("SELECT ")]
    loading = [line for line in page if " = load_dataset(" in line or line.startswith("joined = ")]
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", rig.folder / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    exec("\n".join(loading), names := {"load_dataset": datasets.load_dataset})
    for joined in (duckdb.sql(sql).to_arrow_table().to_pylist(), [*names["joined"]]):
        assert len(joined) == 10 and len({row["gold"] for row in joined}) == 5
        assert all(row["response_text"] == f"echo: q{row['gold']}" for row in joined)
