import pytest

from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError

TEXTS = [{"id": n, "text": text} for n, text in enumerate("abcde")]


def test_a_function_takes_its_arguments_and_fails_row_by_row(write, read, function):
    settings = function(
        "def f(row, before):\n"
        "    if row['id'] == 0: raise KeyError('\\x1b[2J')\n"
        "    if row['id'] == 1: return None\n"
        "    if row['id'] == 2: raise SystemExit(1)\n"
        "    if row['id'] == 3: return {'prompt': 'a', 'extra_body': {'a': object()}}\n"
        "    return {'prompt': before + row['text']}\n"
    )
    rows = read(write(TEXTS), udf_arguments={"before": "> "}, **settings)
    assert [row.id for row in rows] == [0, 1, 2, 3, 4]
    assert rows[0].problem == r"f raised KeyError: '\x1b[2J' (udf.py line 2)."
    assert "must return the row" in rows[1].problem
    assert "SystemExit" in rows[2].problem
    assert "cannot be written as JSON" in rows[3].problem
    assert rows[4].body == {"model": "m", "prompt": "> e"}


def test_ids_that_a_function_makes_are_checked_for_repeats(write, read, function):
    settings = function("def f(row): return {'id': f'x{row[\"id\"] % 4}', 'prompt': 'a'}")
    assert [row.id for row in read(write(TEXTS), **settings)] == ["x0", "x1", "x2", "x3", None]


def test_only_the_rows_to_send_reach_the_function(write, function, tmp_path):
    settings = function("def f(row, seen): seen.append(row['id']); return {'prompt': 'a'}")
    seen = []
    path = write([{"id": n} for n in range(100)])
    rows = Rows(Data(str(path), "m", udf_arguments={"seen": seen}, **settings))
    assert max(seen) < 10
    seen.clear()
    sent = [row.index for row in rows.requests(range(90, 100, 2))]
    assert seen == sent
    assert min(sent) >= 90
    assert next(rows.originals()) == (0, {"id": 0})
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def F(row): return row", 'no function "f". Did you mean "F"'),
        ("def f(row) return row", "cannot load .*SyntaxError.*line 1"),
        ("\nimport not_installed_here", r"ModuleNotFoundError.*\(udf.py line 2\)"),
        ("def f(row, language): return row", "missing a required argument: 'language'"),
        ("async def f(row): return row", "cannot take a row, `ask` and"),
        ("def f(row): return row['txt']", r"line 1: f raised KeyError.*every row.*\"text\""),
        ("def f(row): return row", 'after f, has no "prompt"'),
        ("import uuid\ndef f(row): return {'id': uuid.uuid4().hex}", "could not resume"),
    ],
)
def test_a_function_that_cannot_work_is_refused_at_once(source, message, write, function):
    with pytest.raises(P2PError, match=message):
        Rows(Data(str(write(TEXTS)), "m", **function(source)))


def test_a_function_imports_its_neighbours_and_they_count(write, read, function, tmp_path):
    write("from . import marks\nWORD = 'a' + marks.END", "tools/words.py")
    write("END = '!'", "tools/marks.py")
    write("def fail(): raise KeyError(1)", "late.py")
    write("raise SystemExit", "colorsys.py")
    write("", "unused.py")
    settings = function(
        "import colorsys\n"
        "from tools.words import WORD\n"
        "def f(row):\n"
        "    import late\n"
        "    return late.fail() if row['id'] == 4 else {'prompt': WORD}\n"
    )
    rows = read(path := write(TEXTS), **settings)
    assert rows[0].body["prompt"] == "a!" and "(late.py line 1)" in rows[4].problem
    before = Rows(Data(str(path), "m", **settings)).settings()
    counted = {name.partition("'s ")[2] for name in before} - {""}
    assert counted == {"tools/words.py", "tools/marks.py", "late.py"}

    write("END = '?'", "tools/marks.py")
    after = Rows(Data(str(path), "m", **settings))
    assert next(after.requests()).body["prompt"] == "a?"
    changed = [name for name, value in after.settings().items() if value != before[name]]
    assert changed == ["user function's tools/marks.py"]
    assert not [*tmp_path.rglob("__pycache__")]
    with pytest.raises(P2PError, match="No module named 'unused'"):
        read(path, **function("import importlib\nimportlib.import_module('unused')"))


def test_generate_refuses_what_needs_a_server(write, requests, function):
    with pytest.raises(P2PError, match="f is async, and so needs a server"):
        requests(write(TEXTS), **function("async def f(row, ask): return row"))
    with pytest.raises(P2PError, match="line 1: an embedding needs a server"):
        requests(write([{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}]))
