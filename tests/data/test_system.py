import pyarrow as pa
import pyarrow.parquet as pq
import pytest

USER = {"role": "user", "content": "Hi"}


def system(text):
    return {"role": "system", "content": text}


def test_a_rows_own_system_message_comes_before_the_default(write, read, requests):
    rows = [
        {"prompt": "Hi", "system": "column"},
        {"prompt": "Hi", "system": ""},
        {"messages": [USER], "system": None},
        {"messages": [system("own"), USER]},
        {"messages": [system("own"), USER], "system": "own"},
        {"custom_id": "a", "body": {"messages": [USER]}},
    ]
    texts = ["column", "default", "default", "own", "own", "default"]
    chats = [[system(text), USER] for text in texts]
    assert [row.body["messages"] for row in read(write(rows), system="default")] == chats
    made = requests(write(rows), system="default")
    assert [(each.messages, each.extra) for each in made] == [(chat, {}) for chat in chats]


def test_a_table_gives_its_system_column_beside_a_named_input(read, tmp_path):
    pq.write_table(pa.table({"q": ["Hi", "Hi"], "System": ["a", None]}), tmp_path / "in.parquet")
    first, second = read(tmp_path / "in.parquet", input_column="q")
    assert (first.body["messages"], second.body["messages"]) == ([system("a"), USER], [USER])
    plain, _ = read(tmp_path / "in.parquet", input_column="q", api="completion")
    assert plain.body == {"model": "m", "prompt": "Hi"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "system": 3}, '"system" must be text, not 3'),
        ({"messages": [system("a"), USER], "system": "b"}, "disagree"),
        ({"custom_id": "a", "body": {"prompt": "Hi"}}, "takes no system message"),
    ],
)
def test_a_system_message_that_cannot_be_sent_is_never_dropped(write, refusal, row, message):
    said = refusal(write([row]), system="default")
    assert "line 1" in said and message in said
