import gzip
import json
import os
import random

import msgspec
import pytest

from p2p.data.prompt_rows import MAX_ROW_CHARS
from p2p.errors import P2PError

ROWS = [{"id": "007", "prompt": 'Zürich; "a", b\nc 東京'}, {"id": "08", "prompt": "two"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt\n007,"Zürich; ""a"", b\nc 東京"\n08,two\n'
SAVED = {
    "clean": str.encode,
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no last line break": lambda text: text.rstrip().encode(),
    "blank lines and Ctrl-Z": lambda text: f"\n{text}\n \n\x1a".encode(),
}
LAYOUTS = {
    "in.jsonl": JSONL,
    "no-suffix": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "in.csv": CSV,
    "semicolons.csv": 'id;prompt\n007;"Zürich; ""a"", b\nc 東京"\n08;two\n',
    "spaces.csv": 'id, prompt\n007, "Zürich; ""a"", b\nc 東京"\n08, two\n',
    "in.tsv": 'id\tprompt\n007\t"Zürich; ""a"", b\nc 東京"\n08\ttwo\n',
    "sheet.csv": 'Prompts, May;;\n;;\nID; Prompt;\n007;"Zürich; ""a"", b\nc 東京";\n;;\n08;two;\n',
}


def pairs(rows):
    return [{"id": row.id, "prompt": row.body["prompt"]} for row in rows]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_file_reads_the_same_however_it_was_saved(name, write, read):
    for how, save in SAVED.items():
        assert pairs(read(write(save(LAYOUTS[name]), name))) == ROWS, how


def test_a_delimiter_and_an_encoding_can_be_named(write, read):
    wanted = [{"id": "1", "prompt": "café, please"}]
    assert pairs(read(write("sep=:\nid:prompt\n1:café, please\n", "a.csv"))) == wanted
    path = write("id:prompt\n1:café, please\n".encode("cp1252"), "b.csv")
    assert pairs(read(path, loader_arguments={"delimiter": ":", "encoding": "cp1252"})) == wanted
    with pytest.raises(P2PError, match="not an encoding"):
        read(path, loader_arguments={"encoding": "ansi-ish"})


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"id": 2, "prompt": "cut', "broken JSON at column 21"),
        (b'{"id": 2, "prompt": "caf\xe9"}', "Save the file as UTF-8"),
        (b'{"id": 2, "prompt": "\\ud83d"}', "not a character"),
        (b"\0\0\0", "broken JSON"),
        (b"[1, 2]", "must be an object"),
        (b'{"id": 2, "a": ' + b"[" * 200 + b"]" * 200 + b"}", "more than 100 levels"),
        (b'{"id": 2, "a": ' + b"[" * 100_000, "more than 100 levels"),
        (b'{"id": ' + b"9" * 5000 + b"}", "too many digits"),
        (None, "longer than 16,777,216"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_line_that_cannot_be_read_spoils_only_itself(line, problem, write, read):
    line = line or b'{"prompt": "' + b"x" * MAX_ROW_CHARS + b'"}'
    rows = read(write(b'{"id": 1, "prompt": "a"}\n\n%b\n{"id": 3, "prompt": "c"}\n' % line))
    assert [(row.id, row.place, row.body is None) for row in rows] == [
        (1, "in.jsonl line 1", False),
        (None, "in.jsonl line 3", True),
        (3, "in.jsonl line 4", False),
    ]
    assert problem in rows[1].problem


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"2,one, two", "has 3 cells, and the header 2"),
        (b'2,"never closed', "a quote is out of place"),
        (b'2,"a" b', "a quote is out of place"),
        (b"2,caf\xe9", "Save the file as UTF-8"),
        (b"2,", "null or empty"),
        (None, "longer than"),
    ],
)
def test_a_bad_csv_row_spoils_only_itself(line, problem, write, read):
    line = line or b"2," + b"x" * MAX_ROW_CHARS
    rows = read(write(b'id,prompt\n1,"a\nb"\n%b\n3,c\n4,"d"\n' % line, "in.csv"))
    assert [(row.place[7:], row.body and row.body["prompt"]) for row in rows] == [
        ("line 2", "a\nb"),
        ("line 4", None),
        ("line 5", "c"),
        ("line 6", "d"),
    ]
    assert problem in rows[1].problem


def test_csv_cells_hold_messages_and_request_values(write, read):
    chat = [{"role": "user", "content": "hi"}]
    as_json = json.dumps(chat).replace('"', '""')
    text = f'messages,Max Tokens,stop,ignore_eos\n"{as_json}",8.0,1,TRUE\n"{chat}",,,\n[{{oops,,,\n'
    first, second, third, fourth = read(write(text + 'hi,"1,200"', "in.csv"))
    values = {"max_tokens": 8, "stop": "1", "ignore_eos": True}
    assert first.body == {"model": "m", "messages": chat, **values}
    assert second.body == {"model": "m", "messages": chat}
    assert 'in "messages", broken JSON' in third.problem
    assert fourth.problem == '"max_tokens" must be a whole number, not "1,200".'


def test_an_array_larger_than_a_read_keeps_its_line_numbers(write, read):
    text = json.dumps([{"prompt": f"{n}" * 1000} for n in range(300)], indent=1)
    rows = read(write(text, "in.json"))
    assert [row.body["prompt"] for row in rows] == [f"{n}" * 1000 for n in range(300)]
    assert rows[-1].place == "in.json line 899"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.jsonl", "\n", "holds no rows"),
        ("in.csv", "id,prompt\n", "holds no rows"),
        ("in.txt", "Hello\nthere\n", "line 1: broken JSON.*No other row"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": }]', "line 2: broken JSON"),
        ("in.json", '[{"prompt": "a"},', "no closing"),
        ("in.csv", "prompt,prompt\na,b\n", '2 columns are named "prompt"'),
        ("in.xlsx", b"PK\x03\x04", "save as CSV"),
        ("in.jsonl", "version https://git-lfs", "git lfs pull"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "cannot read"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(name, content, message, write, read):
    with pytest.raises(P2PError, match=message):
        read(write(content, name))


def test_a_path_that_is_no_input_is_refused(write, read, tmp_path):
    write(JSONL, "prompts.jsonl")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(P2PError, match=r"Did you mean .*prompts\.jsonl"):
        read(tmp_path / "promts.jsonl")
    with pytest.raises(P2PError, match="read more than once"):
        read(tmp_path / "pipe")
    with pytest.raises(P2PError, match="name the file itself"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["in.jsonl", "indented.json", "in.csv"])
def test_damage_anywhere_gives_rows_that_can_be_stored_or_a_message(name, write, read):
    pieces = [b'"', b"\n", b",", b"[", b"{", b"}", b"\\", b"\xff", b"\0", b"null", b"\\ud800", b""]
    draw, outcomes = random.Random(0), set()
    for _ in range(150):
        content = bytearray(LAYOUTS[name].encode())
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content[at : at + draw.randint(0, 2)] = draw.choice(pieces)
        try:
            rows = read(write(bytes(content), name))
        except P2PError:
            outcomes.add("refused")
            continue
        assert msgspec.json.encode(rows)
        assert all((row.body is None) != (row.problem is None) for row in rows)
        outcomes.update("bad" if row.problem else "good" for row in rows)
    assert {"good", "bad"} <= outcomes
