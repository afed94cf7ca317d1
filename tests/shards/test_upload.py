"""Who can see an uploaded shard, and what its repo holds."""

from pathlib import Path

import pytest

from p2p.shards.locate import locate
from tests.shards.weights import add_to_shard, contents, read_folder, read_stage, save_model

UPLOAD = ("--num-shards", 2, "--remote-dir", "me/cut")
REPOS = ("me/cut-0.2", "me/cut-1.2")


@pytest.fixture
def model():
    return save_model("model")


@pytest.mark.parametrize(
    ("access", "flags", "is_private"),
    [
        (None, [], True),
        ({"private": True}, [], True),
        ({"gated": True}, [], True),
        ({}, [], False),
        ({}, ["--private"], True),
        (None, ["--public"], False),
        ({"gated": True}, ["--public"], False),
    ],
)
def test_shards_are_no_more_public_than_their_model_unless_asked(
    access, flags, is_private, hub, model, shard
):
    if access is not None:
        hub.publish("me/model", model, **access)
    said = shard(model if access is None else "me/model", *UPLOAD, *flags, warned=True)
    assert [hub.repos[repo].private for repo in REPOS] == [is_private] * 2
    assert f"me/cut-1.2 is uploaded, and is {'private' if is_private else 'public'}" in said


def test_a_private_repo_is_never_made_public(hub, model, shard):
    hub.publish("me/cut-1.2", model, private=True)
    assert "1.2 is uploaded, and is private" in shard(model, *UPLOAD, "--public", warned=True)
    assert hub.repos["me/cut-1.2"].private


@pytest.mark.parametrize(
    ("token", "reason"),
    [
        ("", "Set HF_TOKEN"),
        ("hf_wrong", "Check HF_TOKEN"),
        ("hf_wröng", "HF_TOKEN"),
        (None, "me/cut-1.2 exists and is public"),
    ],
)
def test_an_upload_that_cannot_work_or_would_leak_is_refused_before_cutting(
    token, reason, hub, model, shard, monkeypatch
):
    hub.publish("me/cut-1.2", model)
    monkeypatch.setenv("HF_TOKEN", hub.token if token is None else token)
    refusal = shard(model, *UPLOAD, status=1)
    assert reason in refusal
    assert "hf_" not in refusal
    assert not Path("shards").exists()
    assert list(hub.repos) == ["me/cut-1.2"]


def test_uploading_again_removes_what_an_earlier_upload_had_and_not_the_owners_files(
    hub, model, shard
):
    shard(model, "--num-shards", 2)
    clean = set(contents("shards/shard_1"))
    add_to_shard("shards/shard_1", "credentials.json", "secret")
    hub.publish("me/cut-1.2", "shards/shard_1", private=True)
    files = hub.repos["me/cut-1.2"].files
    files["logo.png"] = files["old.safetensors"] = files["config.json"]

    said = shard(model, *UPLOAD, warned=True)
    assert set(hub.repos["me/cut-1.2"].files) == clean | {"logo.png"}
    assert "removed credentials.json from me/cut-1.2, but its history" in said


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_card_whose_metadata_the_hub_refuses_goes_up_as_text(line_end, hub, model, shard):
    card = "---\nlicense: mit\nbase_model: ./local\n---\n# Tuned\n"
    (model / "README.md").write_text(card, newline=line_end)
    assert '"base_model" is not valid' in shard(model, *UPLOAD, warned=True)
    expected = b"```yaml\nlicense: mit\nbase_model: ./local\n```\n# Tuned\n"
    assert hub.read("me/cut-1.2", "README.md") == expected
    assert read_stage(locate("me/cut-1.2", 1, 2).prepare((2, 2))) == read_folder("shards/shard_1")


def test_another_refusal_is_quoted_and_not_put_off(hub, model, shard):
    hub.refusals["commit"] = [400]
    refusal = shard(model, *UPLOAD, status=1)
    assert "HTTP 400: Not now" in refusal
    assert "later" not in refusal


def test_an_upload_waits_out_the_rate_limit_at_every_call(hub, model, shard, waits):
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    calls = ("whoami", "info", "create", "validate_card", "tree", "preupload", "batch", "commit")
    hub.refusals = {call: [429] for call in calls}
    shard(model, *UPLOAD)
    assert {path: hub.read(REPOS[0], path) for path in hub.repos[REPOS[0]].files} == contents(
        "shards/shard_0"
    )
    assert len([wait for wait in waits if wait >= 7]) == len(calls)
