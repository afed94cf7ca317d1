"""version_1/ holds inputs, with the ids and fingerprints that scans of version 1 gave them."""

import json
from pathlib import Path

import msgspec
import pytest

from p2p.data.rows import Rows
from p2p.data.spec import Data

FOLDER = Path(__file__).with_name("version_1")
CASES = [json.loads(line) for line in (FOLDER / "recorded.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["path"])
def test_a_fingerprint_differs_only_where_the_input_was_misread(case):
    rows = Rows(Data(str(FOLDER / case["path"]), "m", **case["settings"]))
    now, then = rows.fingerprint(), case["fingerprint"]
    assert now.keys() == then.keys()
    assert [name for name in then if now[name] != then[name]] == [
        *filter(None, [case["differs_in"]])
    ]
    if case["differs_in"] != "input":
        assert [row.id for row in rows.requests()] == case["ids"]


def test_an_old_index_is_scanned_again_even_under_the_same_key(tmp_path):
    data, cache = Data(str(FOLDER / "wrapped.jsonl"), "m"), tmp_path / "rows.index"
    Rows(data, cache)
    old = msgspec.msgpack.decode((FOLDER / "rows.index").read_bytes())
    old["key"] = msgspec.msgpack.decode(cache.read_bytes())["key"]
    cache.write_bytes(msgspec.msgpack.encode(old))
    rows = Rows(data, cache)
    assert (old["rows"], rows.total, rows.misread) == (3, 2, "wrapped.jsonl line 2")
