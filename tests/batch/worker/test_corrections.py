"""After rows change, the same command answers only those, and shows no answer that is stale."""

import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from p2p.data.results import parquet_store
from tests.batch.worker.rig import numbered


def write(rig, rows):
    rig.input.write_text("".join(json.dumps(row) + "\n" for row in rows))


def named(prompts):
    return [{"id": name, "prompt": prompt} for name, prompt in prompts.items()]


def stored(rig):
    """Index, id and text of all that the files hold, with no help from the product's reader."""
    if rig.format == "parquet":
        rows = pq.read_table(rig.out).to_pylist() if [*rig.out.glob("*.parquet")] else []
        found = [(row["index"], row["id"], row["response"]) for row in rows]
    else:
        texts = "".join(path.read_text() for path in rig.out.glob("*results.jsonl"))
        found = [
            (int(line["id"][10:]), line["custom_id"], line["response"] and line["response"]["body"])
            for line in map(json.loads, texts.splitlines())
        ]
    found.sort(key=lambda each: each[0])
    return [(index, id, body and body["choices"][0]["text"]) for index, id, body in found]


def wanted(rows):
    return [(at, row.get("id", at), f"echo: {row['prompt']}") for at, row in enumerate(rows)]


def sent_for(rig, rows, workers=1):
    write(rig, rows)
    rig.server.seen = []
    for rank in random.sample(range(workers), workers):
        rig.batch("--rank", rank, "--num-workers", workers)
    assert stored(rig) == wanted(rows)
    return sorted(rig.server.prompts)


def test_only_new_and_changed_rows_are_sent_and_answers_return_with_their_rows(either):
    first = named({name: name for name in "abcdef"})
    sent_for(either, first)
    for path in either.out.glob("[rs]*"):
        path.chmod(0o600)
    edited = named({"y": "y", "f": "f", "a": "A", "b": "b", "c": "C", "e": "e", "z": "z", "x": "b"})
    assert sent_for(either, edited) == ["A", "C", "b", "y", "z"]
    assert "5 of 8 rows are left: 3 new and 2 changed" in either.log
    assert "3 answers are to rows that have changed or gone" in either.log
    assert either.layout().superseded.stat().st_mode & 0o777 == 0o600
    assert (either.metadata()["rows"], either.metadata()["tokens"]["completion"]) == (8, 16)
    assert sent_for(either, first) == [] and "3 answers came back" in either.log
    assert sent_for(either, first[:1]) == [] and either.progress().succeeded == 1
    assert sent_for(either, edited) == []


@pytest.mark.parametrize("has_ids", [True, False])
def test_ranks_send_each_request_once_through_any_edits(either, monkeypatch, has_ids):
    monkeypatch.setattr(parquet_store, "FULL_ROWS", 4)
    draw, asked, rows = random.Random(has_ids), set(), []
    for turn in range(5):
        for _ in range(6):
            name, at = f"{draw.random():.6f}", draw.randint(0, len(rows))
            rows.insert(at, {"prompt": name} | ({"id": name} if has_ids else {}))
        del rows[draw.randrange(len(rows))]
        draw.choice(rows)["prompt"] += " again"
        if turn == 3:
            draw.shuffle(rows)
        prompts = {row["prompt"] for row in rows}
        assert sent_for(either, rows, workers=3) == sorted(prompts - asked)
        asked |= prompts


def test_rows_that_are_the_same_and_have_no_id_each_get_their_own_answer(either):
    same, other = {"prompt": "same"}, {"prompt": "other"}
    assert sent_for(either, [same, same]) == ["same", "same"]
    assert sent_for(either, [other, same, same, same]) == ["other", "same"]
    assert "2 new and 0 changed" in either.log


def test_ids_keep_one_type_when_a_string_comes_and_goes(either):
    numbers = named({1: "a", 2: "b"})
    sent_for(either, numbers)
    write(either, [*numbers, {"id": "x", "prompt": "c"}])
    either.batch()
    assert either.ids() == ["1", "2", "x"] and len(either.server.seen) == 3
    assert sent_for(either, numbers) == []


def test_broken_rows_are_named_before_the_server_and_run_once_they_are_mended(either):
    rows = named({"a": "a", "b": "b", "c": "c", "d": "d"})
    write(either, [rows[0], rows[1] | {"top_p": "x"}, rows[2] | {"id": "a"}, rows[3]])
    either.input.write_text(either.input.read_text().replace('"d"}', '"d"'))
    either.batch()
    before = either.log.partition("sending")[0]
    assert "3 rows of the input cannot be sent" in before
    assert all(f"in.jsonl line {number}: " in before for number in (2, 3, 4))
    assert sent_for(either, rows) == ["b", "c", "d"]
    assert "0 new and 3 changed" in either.log and either.progress().failed == 0


def test_only_what_is_sent_counts_as_a_change(rig):
    schema = {"type": "object", "properties": {"why": {}, "score": {}}}
    row = {"id": 1, "messages": [{"role": "user", "content": "a"}], "json_schema": schema}
    write(rig, [row | {"seed": 1}])
    rig.batch()
    same = {"seed": 1, "label": 2, "top_p": None} | row
    write(rig, [same | {"messages": [{"content": "a", "role": "user"}]}])
    rig.batch()
    assert len(rig.server.seen) == 1
    turned = {"json_schema": schema | {"properties": {"score": {}, "why": {}}}}
    for count, change in enumerate(({"seed": 2}, {"system": "Be brief."}, turned), 2):
        write(rig, [same | change])
        rig.batch()
        assert len(rig.server.seen) == count and len(rig.results()) == 1


def test_the_input_may_change_its_format(rig):
    sent_for(rig, rows := named({"a": "a", "b": "b"}))
    rig.input = rig.folder / "in.parquet"
    pq.write_table(pa.Table.from_pylist(rows), rig.input)
    rig.batch()
    assert len(rig.server.seen) == 2
    assert [path.name for path in rig.out.glob("input*")] == ["input.parquet"]


def test_with_a_function_the_stored_row_stands_for_the_request(rig):
    Path("udf.py").write_text(
        "import uuid\nf = lambda row: {'prompt': row['q'] + uuid.uuid4().hex}"
    )
    for questions in ("ab", "ab", "aB"):
        write(rig, [{"id": at, "q": each} for at, each in enumerate(questions)])
        rig.batch("--udf", "udf.py:f")
    assert sorted(prompt[0] for prompt in rig.server.prompts) == ["B", "a", "b"]


def test_each_replica_answers_a_changed_row_again(rig):
    for prompts in (["a", "b"], ["a", "B"]):
        rig.write(prompts)
        for rank in range(2):
            rig.batch("--replicate", "--rank", rank, "--num-workers", 2)
    assert sorted(rig.server.prompts) == sorted("abB" * 2)
    assert [text for _, _, text in stored(rig)] == ["echo: a"] * 2 + ["echo: B"] * 2


def test_another_input_altogether_is_refused(either):
    sent_for(either, first := named({"a": "a"}))
    write(either, named({"b": "b"}))
    assert "no id and no request in common" in either.batch(code=1)
    assert stored(either) == wanted(first)


def test_a_kill_while_answers_move_loses_none(either, monkeypatch):
    monkeypatch.setattr(parquet_store, "FULL_ROWS", 2)
    first, second = (named(dict(zip("abcd", texts, strict=True))) for texts in ("abcd", "AbCd"))
    sent_for(either, first)
    sent_for(either, second := second[::-1])
    copies = []

    def copying(change):
        def changed(path, *others, **options):
            if not str(path).endswith((".tmp", "lock", "owner")) and Path(path).exists():
                copies.append(shutil.copytree(either.out, either.folder / f"copy-{len(copies)}"))
            return change(path, *others, **options)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying(Path.replace))
        patch.setattr(Path, "unlink", copying(Path.unlink))
        sent_for(either, first)
    assert len(copies) >= 3
    for either.out in copies:
        with either.layout().superseded.open("ab") as file:
            file.write(b'{"id":"batch_req_1","cus')
        assert sent_for(either, second) == sent_for(either, first) == []


def test_a_row_that_changes_under_a_worker_gets_no_answer_under_its_old_key(rig):
    Path("udf.py").write_text(
        "from pathlib import Path\n"
        "def f(row):\n"
        "    if row['id'] == 'row-20' and 'before' in (text := Path('in.jsonl').read_text()):\n"
        "        Path('in.jsonl').write_text(text.replace('before', 'behind'))\n"
        "    return row\n"
    )
    rig.write([*numbered(30), "x" * 50_000, "before"])
    assert "changed while it was being read" in rig.batch("--udf", "udf.py:f", code=1)
    assert "behind" not in rig.server.prompts
    rig.batch("--udf", "udf.py:f")
    assert stored(rig)[-1] == (31, "row-31", "echo: behind")


def test_copies_follow_the_input_and_a_users_own_file_stays(rig):
    for prompts in (["a", "b"], ["A", "B"], ["A"]):
        rig.write(prompts)
        rig.batch("--num-samples", 5)
        assert (rig.out / "input.jsonl").read_text() == rig.input.read_text()
        sample = (rig.out / "input_sampled.jsonl").read_text().splitlines()
        assert [json.loads(line)["prompt"] for line in sample] == prompts
    elsewhere, rig.input = rig.input, rig.out / "input.jsonl"
    rig.write(["mine"])
    rig.batch("--num-samples", 5)
    rig.batch("--num-samples", 5, "-i", elsewhere)
    assert "mine" in rig.input.read_text()


def test_a_damaged_ledger_is_named_and_can_go(rig):
    sent_for(rig, rows := named({"a": "a", "b": "b"}))
    rig.layout().ledger.write_bytes(rig.layout().ledger.read_bytes()[:200])
    assert "ledger.npz" in rig.batch(code=1)
    rig.layout().ledger.unlink()
    assert sent_for(rig, rows) == []
