import hashlib
import json
import os
import subprocess
import sys
import threading
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, path)
    return path


def test_a_folder_of_parquet_is_searched_in_order(tmp_path, read):
    parquet(tmp_path / "lang=fr/deep/0.parquet", [{"prompt": "c", "day": date(2020, 1, 2)}])
    parquet(tmp_path / "lang=en/0.parquet", [{"prompt": "a"}, {"prompt": "b"}])
    parquet(tmp_path / "_temporary/0.parquet", [{"prompt": "unfinished"}])
    assert [(row.id, row.place, row.body["prompt"]) for row in read(tmp_path)] == [
        (0, "lang=en/0.parquet row 0", "a"),
        (1, "lang=en/0.parquet row 1", "b"),
        (2, "lang=fr/deep/0.parquet row 0", "c"),
    ]
    Rows(Data(str(tmp_path), "m")).save_sample(tmp_path / "sample.jsonl")
    last = json.loads((tmp_path / "sample.jsonl").read_text().splitlines()[-1])
    assert last == {"lang": "fr", "prompt": "c", "day": "2020-01-02"}


def test_the_nulls_that_a_table_adds_to_messages_are_not_sent(tmp_path, read):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    chat = [{"role": "user", "content": parts, "name": "n"}, {"role": "user", "content": parts}]
    [row] = read(parquet(tmp_path / "no-suffix", [{"messages": chat}]))
    assert row.body["messages"] == chat


@pytest.mark.parametrize("kind", [pa.string(), pa.json_()], ids=str)
def test_a_null_in_a_column_of_json_text_is_kept(kind, tmp_path, read):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": None}}}]
    table = pa.table({"prompt": ["a"], "tools": pa.array([json.dumps(tools)], kind)})
    assert read(parquet(tmp_path / "a.parquet", table))[0].body["tools"] == tools


def test_generate_reads_tables_and_keeps_their_other_columns(tmp_path, requests):
    rows = [{"text": "a", "day": date(2020, 1, 2), "raw": b"\xff", "seed": float("nan")}]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "saved", parquet(tmp_path / "a.parquet", rows)):
        [request] = requests(path, input_column="text")
        assert (request.prompt, request.sampling) == ("a", {})
        assert request.extra == {"day": "2020-01-02", "raw": "/w==", "seed": None}


def test_bad_bytes_in_a_table_spoil_one_row(tmp_path, read):
    texts = pa.array([b"a", b"\xff", None, b"d"]).view(pa.string())
    rows = read(parquet(tmp_path / "a.parquet", pa.table({"prompt": texts})))
    assert [row.body and row.body["prompt"] for row in rows] == ["a", None, None, "d"]


def test_a_parquet_file_that_was_cut_short_is_named(tmp_path, read):
    parquet(tmp_path / "a.parquet", [{"prompt": "a"}])
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(P2PError, match=r"cannot read .*b\.parquet"):
        read(tmp_path)


def test_a_saved_dataset_is_read_by_split(tmp_path, read):
    train = datasets.Dataset.from_dict({"id": range(3000), "prompt": list(map(str, range(3000)))})
    datasets.DatasetDict(train=train, test=train.select([7, 5])).save_to_disk(tmp_path)
    assert [row.id for row in read(tmp_path, loader_arguments={"split": "test"})] == [7, 5]
    rows = Rows(Data(str(tmp_path / "train"), "m")).requests([2500])
    assert [(row.place, row.body["prompt"]) for row in rows] == [("train row 2500", "2500")]
    with pytest.raises(P2PError, match='has the splits "train", "test"'):
        read(tmp_path)
    with pytest.raises(P2PError, match='no split "dev"'):
        read(tmp_path, loader_arguments={"split": "dev"})


def test_a_dataset_gives_the_rows_that_its_own_loader_gives(tmp_path, write, monkeypatch):
    monkeypatch.setattr(datasets.config, "MAX_SHARD_SIZE", 50_000)
    for name in ("a", "b", "c"):
        chats = [[{"role": "user", "content": c}] for c in ("hi", [{"type": "text", "text": "a"}])]
        write(
            [{"id": f"{name}{n}", "messages": chats[n % 2]} for n in range(2500)], f"{name}.jsonl"
        )
    arguments = {"data_files": str(tmp_path / "*.jsonl"), "cache_dir": str(tmp_path / "cache")}
    arguments |= {"split": "train[1200:6800]+train[:3]", "chunksize": 1 << 16}
    expected = list(datasets.load_dataset("json", **arguments))
    rows = Rows(Data("json", "m", kind="hf", loader_arguments=arguments))
    assert [row for _, row in rows.originals()] == expected
    some = rows.requests(range(0, rows.total, 1111))
    assert [{"id": row.id, "messages": row.body["messages"]} for row in some] == expected[::1111]


def test_a_saved_dataset_with_a_dictionary_column_can_be_resumed(tmp_path):
    texts = pa.array([f"p{n}" for n in range(3000)]).dictionary_encode()
    with pa.ipc.new_stream(tmp_path / "0.arrow", pa.schema({"prompt": texts.type})) as writer:
        writer.write_table(pa.table({"prompt": texts}), max_chunksize=1000)
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "0.arrow"}]}')
    [row] = Rows(Data(str(tmp_path), "m")).requests([2500])
    assert row.body["prompt"] == "p2500"


COMMIT = "a" * 40
CARD = """---
configs:
- {config_name: en, data_files: [{split: train, path: en.jsonl}]}
- {config_name: fr, data_files: [{split: train, path: fr.jsonl}]}
---
"""
FILES = {"README.md": CARD, "en.jsonl": '{"text": "one"}\n', "fr.jsonl": '{"text": "un"}\n' * 3}


class DatasetHub(BaseHTTPRequestHandler):
    """As much of the Hub as the real client needs to download me/words."""

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        path = urlsplit(self.path).path
        name, status = path.rpartition("/")[2], 200
        listed = [
            {"type": "file", "path": name, "rfilename": name, "size": len(text), "oid": name}
            for name, text in FILES.items()
        ]
        if path.endswith((f"/tree/{COMMIT}", f"/paths-info/{COMMIT}")):
            text = json.dumps(listed)
        elif path.startswith("/api/datasets/me/words") and "/tree/" not in path:
            text = json.dumps({"id": "me/words", "sha": COMMIT, "siblings": listed})
        elif name in FILES:
            text = FILES[name]
        else:
            text, status = "", 404
        self.send_response(status)
        etag = hashlib.sha1(text.encode()).hexdigest()
        headers = {"Content-Length": len(text), "ETag": etag, "X-Repo-Commit": COMMIT}
        for key, value in (headers | {"X-Error-Code": "EntryNotFound"}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text.encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


LOAD = """
import json
from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError

arguments = {"data_files": "fr.jsonl", "split": "train[:2]", "streaming": True}
rows = Rows(Data("me/words", "m", input_column="text", loader_arguments=arguments))
print(json.dumps([rows.fingerprint(), [row.body["prompt"] for row in rows.requests()]]))
try:
    Rows(Data("me/other", "m"))
except P2PError as error:
    print(error)
"""


def test_a_dataset_from_the_hub_then_loads_offline_as_the_same_input(tmp_path):
    def load(**variables):
        env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_DATASETS_CACHE": str(tmp_path / "datasets"), "no_proxy": "*", **variables}
        done = subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        try:
            online = load(HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0", HF_UPDATE_DOWNLOAD_COUNTS="0")
        finally:
            hub.shutdown()
    offline = load(HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="1")
    assert json.loads(online[0])[1] == ["un", "un"]
    assert offline[0] == online[0]
    assert "cannot load the dataset me/other" in online[1]
    assert "download the dataset first" in offline[1]
