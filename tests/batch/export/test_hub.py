"""`export --push-to-hub`, by the real client."""

import io

import pyarrow.parquet as pq
import pytest

from tests.support.hub import TOKEN, serve_hub


@pytest.fixture
def hub(rig, monkeypatch):
    rig.write(["a", "b"])
    rig.batch()
    with serve_hub(rig.folder / "hub") as hub:
        for name, value in hub.env(rig.folder / "home").items():
            monkeypatch.setenv(name, value)
        yield hub


def answers(hub, name):
    file = io.BytesIO(hub.read(f"datasets/{name}", "data/train.parquet"))
    return pq.read_table(file)["response_text"].to_pylist()


def test_a_dataset_is_private_and_a_second_export_replaces_the_first(rig, export, hub):
    assert "me/answers, which is private" in export.call("--push-to-hub", "me/answers")
    assert hub.repos["datasets/me/answers"].private
    assert answers(hub, "me/answers") == ["echo: a", "echo: b"]
    rig.write(["a", "c"])
    rig.batch()
    export.call("--push-to-hub", "me/answers")
    assert answers(hub, "me/answers") == ["echo: a", "echo: c"]


def test_nothing_becomes_public_unasked(export, hub):
    assert "which is public" in export.call("--push-to-hub", "me/open", "--public")
    commits = len(hub.repos["datasets/me/open"].commits)
    assert "exists and is public" in export.call("--push-to-hub", "me/open", code=1)
    assert len(hub.repos["datasets/me/open"].commits) == commits


def test_an_upload_that_cannot_work_is_refused_before_the_export(rig, export, hub, monkeypatch):
    (theirs := rig.folder / "theirs").mkdir()
    (theirs / "train.csv").write_text("a\n")
    hub.publish("datasets/me/taken", theirs, private=True)
    assert "holds train.csv" in export.call("--push-to-hub", "me/taken", code=1)
    assert "uploads Parquet" in export.call("--push-to-hub", "me/a", "--format", "jsonl", code=1)
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}x")
    assert "Check HF_TOKEN" in export.call("--push-to-hub", "me/a", code=1)
    assert TOKEN not in export.said and not (rig.folder / "out-export.parquet").exists()
