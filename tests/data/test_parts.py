import gzip
import json
import os
import tracemalloc
from dataclasses import replace
from itertools import compress, count

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from p2p.data import json_files, scan
from p2p.data.prompts import read_requests
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import Ledger
from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError


def ledger(rows, parts):
    return Ledger(rows, Layout(rows.files[0].with_name("out"), "jsonl", 0, parts))


def of_part(rows, part, parts):
    return rows.requests(compress(count(), ledger(rows, parts).share(part).marks))


def numbered(size):
    return [{"id": f"r{n}", "prompt": f"é{n}\n東"} for n in range(size)]


@pytest.mark.parametrize(
    "name", ["a.jsonl", "utf16.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "*"]
)
def test_a_part_has_the_same_rows_as_a_reading_from_the_start(name, write, tmp_path):
    stored = numbered(5000)
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in stored)
    if name == "a.csv":
        text = "id;prompt\r\n" + "".join(f'{row["id"]};"{row["prompt"]}"\r\n' for row in stored)
    content = text.encode("utf-16" if name == "utf16.jsonl" else "utf-8-sig")
    path = write(gzip.compress(content) if name.endswith(".gz") else content, name)
    if name == "*":
        path.unlink()
        write(stored[:1500], "0.jsonl")
        write("\n", "1.jsonl")
        pq.write_table(
            pa.Table.from_pylist(stored[1500:3000]), tmp_path / "2.pq", row_group_size=700
        )
        write(stored[3000:], "3.jsonl")
        path = tmp_path / "*.*"
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(stored), path, row_group_size=700)
    data = Data(str(path), "m")
    whole = list(Rows(data, tmp_path / "scan").requests())
    assert [{"id": row.id, "prompt": row.body["prompt"]} for row in whole] == stored

    rows = Rows(data, tmp_path / "scan")
    found = [row for part in range(3) for row in of_part(rows, part, 3)]
    assert sorted(found, key=lambda row: row.index) == whole
    left = [1023, 1024, 2048, 4999]
    assert list(rows.requests(left)) == [whole[n] for n in left]


@pytest.mark.parametrize(("total", "parts"), [(1, 1), (3, 5), (17, 4), (100, 3), (1000, 7)])
def test_parts_hold_each_row_once_and_differ_by_one_at_most(total, parts, write):
    rows = Rows(Data(str(write(numbered(total))), "m"))
    indexes = [[row.index for row in of_part(rows, part, parts)] for part in range(parts)]
    assert sorted(index for part in indexes for index in part) == list(range(total))
    assert all(part == sorted(part) for part in indexes)
    counts = ledger(rows, parts).sizes()
    assert counts == [len(part) for part in indexes]
    assert max(counts) - min(counts) <= 1


def test_parts_share_an_input_that_is_sorted_by_length(write):
    rows = Rows(Data(str(write([{"prompt": "x" * n} for n in range(1, 641)])), "m"))
    work = [sum(len(row.body["prompt"]) for row in of_part(rows, part, 4)) for part in range(4)]
    assert max(work) < 1.15 * min(work)


def test_a_part_reads_little_of_the_others_rows(write, monkeypatch):
    rows = Rows(Data(str(write('"a"\n' * 100_000)), "m"))
    read, seen = json_files.Json.read, []
    monkeypatch.setattr(
        json_files.Json, "read", lambda *args: (seen.append(1) or each for each in read(*args))
    )
    assert len(list(of_part(rows, 500, 1000))) == 100
    assert len(seen) < 20_000


def test_rows_are_not_held_in_memory(write):
    path = write([{"id": f"{n}" * 500, "prompt": "x" * 8000} for n in range(2000)])
    tracemalloc.start()
    try:
        assert sum(1 for _ in Rows(Data(str(path), "m")).requests()) == 2000
        assert sum(1 for _ in read_requests(path)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_a_sample_follows_its_seed_and_is_kept(write, read, tmp_path):
    path = write([{"prompt": f"p{n}"} for n in range(3000)])
    rows = Rows(Data(str(path), "m", num_samples=4))
    ids = [row.id for row in rows.requests()]
    assert ids == [269, 855, 921, 2693]  # A resume under a later release must draw the same.
    assert [row.index for row in rows.requests()] == [0, 1, 2, 3]
    assert [row.id for row in read(path, num_samples=4, sample_seed=-1)] != ids
    assert list(rows.originals()) == [(at, {"prompt": f"p{n}"}) for at, n in enumerate(ids)]
    rows.save_sample(tmp_path / "kept" / "sample.jsonl")
    kept = read(tmp_path / "kept" / "sample.jsonl")
    assert [row.body for row in kept] == [row.body for row in rows.requests()]
    assert Rows(Data(str(path), "m", num_samples=9999)).total == 3000


def test_a_saved_scan_is_used_until_the_input_changes(write, tmp_path, monkeypatch):
    path, cache = write(numbered(3)), tmp_path / "scan"
    data = Data(str(path), "m")
    before = Rows(data, cache).fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr(scan, "scan")
        assert Rows(data, cache).fingerprint() == before

    assert Rows(replace(data, num_samples=2), cache).total == 2
    cache.write_bytes(cache.read_bytes()[:-9])
    assert Rows(data, cache).total == 3
    stat = path.stat()
    path.write_text(path.read_text().replace("r2", "r1"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert [row.id for row in Rows(data, cache).requests()] == ["r0", "r1", None]
    cache.write_bytes(msgspec.msgpack.encode({"version": 4}))
    with pytest.raises(P2PError, match="format version 4"):
        Rows(data, cache)


def test_an_input_that_changes_under_a_worker_stops_it(write):
    rows = Rows(Data(str(path := write(numbered(3))), "m"))
    path.touch()
    assert len(list(rows.requests())) == 3
    write(numbered(4))
    with pytest.raises(P2PError, match="changed while it was being read"):
        next(rows.requests())


def test_a_fingerprint_names_what_changed(write, function):
    values = {"temperature": 0, "top_p": 1}
    settings = function("def f(row, a=0): return row")
    data = Data(str(write(numbered(3))), "m", request_values=values, **settings)
    before = Rows(data).fingerprint()

    def changed(**changes):
        after = Rows(replace(data, **changes)).fingerprint()
        return [name for name in before if before[name] != after[name]]

    assert changed(path=str(write(numbered(3), "moved.jsonl"))) == []
    assert changed(request_values=dict(reversed(values.items()))) == []
    assert changed(path=str(write(numbered(4), "more.jsonl"))) == ["input"]
    assert changed(model="other") == ["model"]
    assert changed(api="chat-completion") == changed(input_column="id") == ["prompt"]
    assert changed(id_column="prompt") == ["id column"]
    assert changed(request_values={}) == ["request values"]
    assert changed(num_samples=2) == ["sample"]
    assert changed(udf_arguments={"a": 1}) == ["user function"]
    assert changed(**function("def f(row): return dict(row)")) == ["user function"]


def test_keys_are_those_that_stored_results_have(write, read, function):
    rows = [
        {"id": 1, "system": "Be brief.", "prompt": "Hello é"},
        *[{"prompt": "a", "seed": 1}] * 2,
    ]
    assert [row.key for row in read(write(rows))] == [2802633038508832608, 2, 3209867862200944148]
    assert [row.key for row in read(write(rows[:1]), **function("def f(row): return row"))] == [
        314240594710820228
    ]
