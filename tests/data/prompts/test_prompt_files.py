"""How a file's bytes become rows."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.data import decoding, sampling
from p2p.data import prompt_rows as rows
from p2p.data.prompts import read_requests
from p2p.errors import P2PError

ROOT = Path(__file__).parents[3]
PROMPTS = ["Grüße 🙂", "two\nlines\u2028and\x85more", "  spaces "]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
LAYOUTS = {
    "lines": "\n".join(LINES) + "\n",
    "blank lines": "\n\n" + "\n \t\n".join(LINES),
    "CRLF": "\r\n".join(LINES) + "\r\n\x1a",
    "CR": "\r".join(LINES),
    "one line": "".join(LINES),
    "joined files": "\n\ufeff".join(LINES),
    "pretty": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array": json.dumps(ROWS),
    "pretty array": json.dumps(ROWS, indent=2),
    "trailing comma": "[" + ",\n".join(LINES) + ",\n]",
    "array of strings": json.dumps(PROMPTS),
}


def prompts(requests):
    return [request.prompt for request in requests]


@pytest.mark.parametrize("name", ["p.jsonl", "p.JSON", "p.txt", "p"])
def test_every_json_layout_reads_alike_under_any_name(read, name):
    for layout, content in LAYOUTS.items():
        assert prompts(read(content, name)) == PROMPTS, layout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_unicode_encoding_reads_alike(read, encoding, mark):
    assert prompts(read((mark + LAYOUTS["CRLF"]).encode(encoding))) == PROMPTS
    assert prompts(read(f"{mark}Grüße\r\n日本".encode(encoding), "p.txt")) == ["Grüße", "日本"]


def test_plain_text_is_a_prompt_a_line(read):
    requests = read("first \r\n\r\n  second\u2028still\\n\n\ufeffthird", "p.txt")
    assert prompts(requests) == ["first", "  second\u2028still\\n", "third"]
    assert [request.id for request in requests] == [0, 1, 2]
    assert [request.where for request in requests] == [f"p.txt line {n}" for n in (1, 3, 4)]


@pytest.mark.parametrize(
    "line",
    ["[INST] Hi [/INST]", "[1] Cite", "{name} is", '"Hi," she said', "42", "null", "# A title"],
)
def test_text_that_starts_like_json_stays_text(read, line):
    later = 'Fix this: {"prompt": 1'
    assert prompts(read(f"{line}\n{later}\n", "p")) == [line, later]


@pytest.mark.parametrize("name", ["p.jsonl", "p.txt"])
@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', 3, "line 4, column 1"),
        ('{"prompt": "a"}\n{"prompt": "b', 2, "ends in the middle"),
        ('{"prompt": "a\nb"}', 1, "not closed"),
        ('{"prompt": "a\tb"}', 1, '"\\t"'),
        ('{"prompt": "a"},\n{"prompt": "b"}', 1, "stray comma"),
        ('{"prompt": "a"}\nand some text', 2, "expecting a row"),
        ('My prompts\n{"prompt": "a"}', 1, "expecting a row"),
        ('# mine\n{"id": 1, "prompt": "a"}', 1, "no comments"),
        ('```json\n{"prompt": "a"}\n```', 1, "Markdown fence"),
        ('{"prompt": "a", }', 1, "remove the comma"),
        ("{'prompt': 'a'}", 1, "double quotes"),
        ("{\u201cprompt\u201d: \u201ca\u201d}", 1, "double quotes"),
        ('{prompt: "a"}', 1, "column 2"),
        ('prompt": "a"}', 1, "column 1"),
        ('[\n{"prompt": "a"},\n', 1, "no closing"),
        ('[\n{"prompt": "a"}\n{"prompt": "b"}]', 3, 'expecting ","'),
        ('[\n{"prompt": "a"},\n{"prompt": "b",\n "prompt": "c"}]', 3, "twice"),
        ('{"prompt": "a"}\n{"prompt": "\\ud83d"}', 2, "not a character"),
        ('{"prompt": "a", "x": ' + "9" * 5000 + "}", 1, "too many digits"),
        ('{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", 1, "100 levels"),
        ("[" * 100_000, 1, "100 levels"),
        ('{"prompt": "a"}\n17', 2, "must be an object"),
        ('{"prompt": "a"}\n{"prompt": "café"}'.encode("cp1252"), 2, "Save the file as UTF-8"),
        ('{"prompt": "a"}\n\0\0\0', 2, "NUL"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_broken_json_is_never_text_and_names_its_line(refusal, name, content, line, cause):
    message = refusal(content, name)
    assert message.startswith(f"{name} line {line}: ")
    assert cause in message


def test_rows_that_share_a_line_are_counted(refusal):
    assert refusal('[{"prompt": "a"}, {}]').startswith("p.jsonl line 1 (row 2): ")


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("", "p.jsonl", "no prompts"),
        ("\ufeff \n\n", "p.txt", "no prompts"),
        ("[]", "p", "no prompts"),
        ("plain text", "p.jsonl", ".txt"),
        ("id,prompt\n1,a", "p.csv", "CSV"),
        (gzip.compress(b"a", mtime=0), "p.gz", "compressed"),
        (b"PAR1\x15\x04", "p", "Parquet"),
        ("{\\rtf1 a}", "p.txt", "formatted document"),
    ],
)
def test_a_file_without_prompts_says_what_it_is(refusal, content, name, cause):
    assert cause in refusal(content, name)


def test_a_path_that_cannot_be_read_says_why(tmp_path):
    with pytest.raises(P2PError, match="No such file"):
        read_requests(str(tmp_path / "missing"))
    with pytest.raises(P2PError, match="Is a directory"):
        read_requests(str(tmp_path))


def test_sizes_past_the_limits_are_refused(refusal, tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(decoding.MAX_FILE_BYTES + 1)
    with pytest.raises(P2PError, match="larger than 1024 MiB"):
        read_requests(str(tmp_path / "huge"))
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 1 << 21)
    with pytest.raises(P2PError, match="larger than 2 MiB"):
        read_requests("/dev/zero")
    monkeypatch.setattr(rows, "MAX_ROWS", 2)
    monkeypatch.setattr(rows, "MAX_ROW_CHARS", 20)
    assert "line 3: more than 2 prompts" in refusal("a\nb\nc", "p.txt")
    assert "line 2: the row is longer" in refusal("a\n" + "b" * 21, "p.txt")
    assert "line 1: the row is longer" in refusal(json.dumps({"prompt": "b" * 21}))


def test_a_pipe_is_read_by_its_path():
    reader, writer = os.pipe()
    os.write(writer, LAYOUTS["pretty"].encode())
    os.close(writer)
    assert prompts(read_requests(f"/dev/fd/{reader}")) == PROMPTS
    os.close(reader)


def test_standard_input_is_utf8_in_any_locale_and_torch_stays_out():
    script = (
        "import sys, p2p.data.results.writer; from p2p.data.prompts import read_requests\n"
        "print(ascii(read_requests('-')[0].prompt), {'torch', 'vllm'} & set(sys.modules))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        input="é\n".encode(),
        env=os.environ | {"PYTHONIOENCODING": "latin-1"},
        cwd=ROOT,
    )
    assert printed == b"'\\xe9' set()\n"


def test_the_examples_load():
    counts = {path.name: len(read_requests(str(path))) for path in ROOT.glob("examples/prompts.*")}
    assert counts == {"prompts.jsonl": 5, "prompts.txt": 3}


def test_the_manual_names_every_row_key():
    manual = (ROOT / "docs/inputs.md").read_text()
    assert [key for key in (*sampling.KEYS, *sampling.REFUSED) if f"`{key}`" not in manual] == []


@given(st.sampled_from(["lines", "pretty", "pretty array"]), st.data())
def test_json_that_lost_a_character_is_never_read_as_text(read, layout, data):
    content = LAYOUTS[layout]
    cut = data.draw(st.integers(0, len(content) - 1))
    try:
        requests = read(content[:cut] + content[cut + 1 :], "p")
    except P2PError as error:
        assert str(error).startswith("p line ")
    else:
        assert len(requests) == len(PROMPTS)
        assert not any("prompt" in prompt for prompt in prompts(requests))


@given(st.binary(max_size=40) | st.text('{}[]",:\\ \n\r0e-promt\ufeff', max_size=40))
def test_any_bytes_give_requests_or_an_error_that_names_the_file(read, content):
    try:
        assert all(prompts(read(content, "p")))
    except P2PError as error:
        assert str(error).startswith("p ")
