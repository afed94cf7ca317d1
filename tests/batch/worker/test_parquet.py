"""The folder reads as one table."""

import json

import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.batch.worker import attempt
from p2p.data.results import columns, parquet_store
from p2p.data.results.responses import Counts, Result
from tests.batch.worker.rig import numbered


@pytest.fixture(autouse=True)
def _parquet(rig):
    rig.format = "parquet"


def test_every_reader_sees_one_table_though_a_part_has_only_errors(rig, tmp_path):
    import datasets
    import pandas

    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    rich = {"choices": [{"message": {"content": None, "tool_calls": [call]}, "stop_reason": 7}]}
    ids = rig.write(["[status 400]", "plain", "[body]" + json.dumps(rich)])
    for rank in range(4):
        flags = ["--rank", rank, "--num-workers", 4, "--num-samples", 3]
        rig.batch(*flags, "--api-type", "chat-completion", code=int(rank == 0))

    files = sorted(rig.out.rglob("*.parquet"))
    assert len(files) == 3 and len({pq.read_schema(path) for path in files}) == 1
    assert rig.ids() == ids == sorted(pandas.read_parquet(rig.out)["id"])
    loaded = datasets.load_dataset(str(rig.out), split="train", cache_dir=str(tmp_path / "cache"))
    failed, plain, calling = sorted(loaded, key=lambda row: row["id"])
    assert failed["response"] is None and failed["error"]["status_code"] == 400
    assert plain["response"]["choices"][0]["message"]["content"] == "echo: plain"
    assert plain["response"]["usage"]["completion_tokens"] == 2
    assert calling["response"]["choices"][0]["message"]["tool_calls"] == [call]
    assert rig.results(2, 4)[0].response["choices"][0]["stop_reason"] == 7


def test_checkpoints_fill_few_files_that_can_be_read_meanwhile(rig, monkeypatch):
    monkeypatch.setattr(attempt, "SAVE_EVERY_S", 0.02)
    monkeypatch.setattr(parquet_store, "_JOURNAL_BYTES", 1)
    monkeypatch.setattr(parquet_store, "FULL_ROWS", 60)
    ids, sizes, ours = rig.write(numbered(150)), [], []
    rig.server.behaviour.delay_s = 0.01

    def look():
        is_last = rig.progress() and rig.progress().state == "done"
        ours.append(len(rig.results()))
        found = [i for path in rig.layout().tables() for i in pq.read_table(path)["id"].to_pylist()]
        sizes.append((len(found), len(set(found))))
        return is_last

    rig.when(look)
    rig.batch("--max-connections", 2)
    rig.close()
    assert len(set(sizes)) > 2 and all(rows == distinct for rows, distinct in sizes)
    assert ours == sorted(ours) and ours[-1] == 150
    assert rig.ids() == ids and len(rig.layout().tables()) <= 3 and not rig.layout().journals()


def test_a_reader_that_has_the_old_footer_outlasts_a_checkpoint(rig):
    rig.layout().own("").mkdir(parents=True)
    store, readers = parquet_store.ParquetStore(rig.layout(), int), []
    for index in range(1, 3001):
        response = {"choices": [{"text": f"{index} " * (index % 400)}]}
        store.add(Result(index, index, response, None, Counts()))
        if index in (7, 2900, 3000):
            store.close()
            readers.append(pyarrow.dataset.dataset(rig.out))
            assert readers[-1].count_rows() == index
    whole = pq.read_table(rig.out)
    assert [reader.to_table() for reader in readers] == [whole[:7], whole[:2900], whole]


def test_a_damaged_file_is_named_and_its_rows_run_again(rig):
    ids = rig.write(numbered(3))
    rig.batch()
    [path] = rig.layout().tables()
    path.write_bytes(path.read_bytes()[:-9])
    assert f"{path} is damaged" in rig.batch(code=1)
    path.unlink()
    rig.batch()
    assert rig.ids() == ids


def test_a_python_servers_infinity_and_half_characters_are_kept(rig):
    choice = {"text": "a\ud83d", "logprobs": {"token_logprobs": [None, float("-inf")]}}
    rig.write(["[body]" + json.dumps({"choices": [choice]})])
    rig.batch()
    [kept] = rig.results()[0].response["choices"]
    assert (kept["text"], kept["logprobs"]["token_logprobs"]) == ("a?", [None, -9999])


KEYS = st.sampled_from(["choices", "message", "content", "logprobs", "usage", "index", "other"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(max_size=3)
VALUES = st.recursive(LEAVES, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v))


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@given(st.dictionaries(KEYS, VALUES, min_size=1))
def test_any_response_reads_back_whole(response):
    [row] = columns.to_table([Result(0, 5, response, None, Counts())], 0, int).to_pylist()
    assert without_nulls(columns.to_result(row).response) == without_nulls(response)
