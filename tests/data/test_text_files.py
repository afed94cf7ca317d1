import gzip
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pyarrow as pa
import pytest

from p2p.data import formats
from p2p.data.values import MAX_ROW_CHARS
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
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "UTF-32": lambda text: text.encode("utf-32"),
    "no last line break": lambda text: text.rstrip().encode(),
    "blank lines and Ctrl-Z": lambda text: f"\n{text}\n \n\x1a".encode(),
}
LAYOUTS = {
    "in.jsonl": JSONL,
    "no-suffix": JSONL,
    "json.txt": JSONL,
    "IN.JSONL.ZST": JSONL,
    "one line.jsonl": JSONL.replace("}\n", "}"),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff"),
    "wrapped.jsonl": JSONL.replace('"08", ', '"08",\n  '),
    "in.csv.gz": CSV,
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
def test_a_file_reads_the_same_however_it_was_saved(name, write, prompts):
    expected = [(row["id"], row["prompt"]) for row in ROWS]
    for how, save in SAVED.items():
        assert prompts(write(save(LAYOUTS[name]), name)) == expected, how


def test_plain_text_is_a_prompt_a_line(write, prompts, requests):
    for how, save in SAVED.items():
        path = write(save("first \n\n  Grüße\u2028still\\n\n\ufeffthird\n"), "in.txt")
        assert prompts(path) == [("0", "first"), ("1", "  Grüße\u2028still\\n"), ("2", "third")], (
            how
        )
    path = write("a\n\nb", "in.txt")
    assert [each.where for each in requests(path)] == ["in.txt line 1", "in.txt line 3"]


@pytest.mark.parametrize(
    "line",
    ["[INST] Hi [/INST]", "[1] Cite", "{name} is", '"Hi," she said', "42", "null", "# A title"],
)
def test_text_that_starts_like_json_stays_text(line, write, prompts):
    later = 'Fix this: {"prompt": 1'
    assert prompts(write(f"{line}\n{later}\n", "p")) == [("0", line), ("1", later)]


def test_a_named_format_overrides_the_suffix(write, prompts):
    assert prompts(write('{"prompt": "a"}'), kind="text") == [("0", '{"prompt": "a"}')]
    assert prompts(write("prompt\na"), kind="csv") == [("0", "a")]


@pytest.mark.parametrize("name", ["p.jsonl", "p.txt"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: broken JSON at column 15"),
        ('{"prompt": "a"},\n{"prompt": "b"}', 'line 1: broken JSON at column 16, ","'),
        ('{"prompt": "a"}\nand some text', 'line 2: broken JSON at column 1, "and some text"'),
        ('{"prompt": "a"}\n{\n "stop": [\n  "b"\n ]x\n}', "line 5: broken JSON"),
        ("{'prompt': 'a'}", "double quotes"),
        ('[\n{"prompt": "a"},\n{"prompt": "b",\n "prompt": "c"}]', "line 3: the key"),
        ('[{"prompt": "a"}, {}]', "line 1 (row 2): "),
        ('```json\n{"prompt": "a"}\n```', "JSON"),
        ('prompt": "a"}', "JSON"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_broken_json_is_never_text(name, content, cause, write, refusal):
    assert cause in refusal(write(content, name))


def test_a_file_in_another_encoding_is_told_what_to_pass(write, refusal, prompts):
    for name, text in {"a.csv": "prompt\ncafé", "a.txt": "café", "a.json": '["café"]'}.items():
        path = write(text.encode("cp1252"), name)
        assert """--dataset-kwargs '{"encoding": "cp1252"}'""" in refusal(path)
        assert prompts(path, loader_arguments={"encoding": "cp1252"}) == [("0", "café")]


@pytest.mark.parametrize("last", ['It is 5" wide', 'It is 5"', "Third"])
def test_a_tsv_with_no_quoting_loses_no_row(last, write, refusal, prompts):
    path = write(f'id\tprompt\n1\t"Go, she said\n2\tSecond\n3\t{last}\n', "in.tsv")
    assert refusal(path).startswith("in.tsv line 2: ")
    assert '{"quotes": false}' in refusal(path)
    found = prompts(path, loader_arguments={"quotes": False})
    assert found == [("1", '"Go, she said'), ("2", "Second"), ("3", last)]


def test_a_quoted_tsv_cell_may_hold_lines_with_tabs(write, prompts):
    path = write('id\tprompt\n1\t"def f():\n\treturn 1"\n2\t5" wide\n', "in.tsv")
    assert prompts(path) == [("1", "def f():\n\treturn 1"), ("2", '5" wide')]
    assert prompts(write('id\tprompt\tx\n1\t"a\nb"\tc\n', "in.tsv")) == [("1", "a\nb")]
    path = write('id\tprompt\n1\t"a\nb\tc"\n', "in.tsv")
    assert prompts(path, loader_arguments={"quotes": True}) == [("1", "a\nb\tc")]


def test_arrays_are_read_as_pandas_and_datasets_print_them(tmp_path, read, requests):
    import datasets

    chat = [{"content": "it's [1 2] 'a' 'b'", "role": "user"}, {"content": '"\n', "role": "user"}]
    values = {"stop": ["END", "it's"], "stop_token_ids": [7, 1000], "bad_words": []}
    datasets.Dataset.from_list([{"messages": chat, **values}]).to_csv(path := tmp_path / "in.csv")
    assert "[   7 1000]" in path.read_text()
    assert read(path)[0].body == {"model": "m", "messages": chat, **values}
    assert [(each.messages, each.sampling) for each in requests(path)] == [(chat, values)]


def test_an_array_that_was_printed_without_its_middle_is_refused(write, refusal):
    path = write("prompt,bad_words\na,['b' 'c' ... 'z']\n", "in.csv")
    assert refusal(path).startswith('in.csv line 2: in "bad_words"')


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
    values = {"max_tokens": 8, "stop": ["1"], "ignore_eos": True}
    assert first.body == {"model": "m", "messages": chat, **values}
    assert second.body == {"model": "m", "messages": chat}
    assert 'in "messages", broken JSON' in third.problem
    assert fourth.problem == '"max_tokens" must be an integer, not "1,200".'
    short, long = read(write("prompt,seed\na,1.25E+02\nb,1.23457E+11\n", "seeds.csv"))
    assert short.body["seed"] == 125
    assert "must be an integer" in long.problem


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
        ("in.jsonl", "Hello\nthere\n", "line 1: broken JSON.*No other row"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": }]', "line 2: broken JSON"),
        ("in.json", '[{"prompt": "a"},', "no closing"),
        ("in.csv", "prompt,prompt\na,b\n", '2 columns are named "prompt"'),
        ("in.txt", "{\\rtf1 a}", "formatted document"),
        ("in.txt", b"a\xff\0b", "NUL byte"),
        ("in.jsonl.zst", pa.compress(JSONL.encode(), "zstd", asbytes=True)[:-5], "cannot read"),
        ("in.xlsx", b"PK\x03\x04", "save as CSV"),
        ("in.jsonl", "version https://git-lfs", "git lfs pull"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "cannot read"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(name, content, message, write, refusal):
    assert re.search(message, refusal(write(content, name)))


def test_a_path_that_is_no_input_is_refused(write, read, tmp_path):
    write(JSONL, "prompts.jsonl")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(P2PError, match=r"Did you mean .*prompts\.jsonl"):
        read(tmp_path / "promts.jsonl")
    with pytest.raises(P2PError, match="read more than once"):
        read(tmp_path / "pipe")


@pytest.mark.parametrize("name", ["objects.jsonl", "in.csv"])
def test_generate_reads_a_pipe(name, requests, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(LAYOUTS[name].encode()))
    os.close(writer)
    found = requests(f"/dev/fd/{reader}", kind="csv" if name == "in.csv" else None)
    os.close(reader)
    assert [{"id": each.id, "prompt": each.prompt} for each in found] == ROWS
    monkeypatch.setattr(formats, "MAX_PIPE_BYTES", 1 << 21)
    with pytest.raises(P2PError, match="has over 2 MiB"):
        requests("/dev/zero")


def test_a_dry_run_is_utf8_in_an_ascii_locale():
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, Path(__file__).parents[2] / "generate.py", "--dry-run"]
    for words in (["--prompt-file", "-"], ["--prompts", "é東"]):
        printed = subprocess.check_output([*command, *words], input="é東\n".encode(), env=env)
        assert printed.decode() == '{"id": 0, "prompt": "é東"}\n'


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
