"""Downloads, uploads and resuming, through the real client and a stand-in Hub."""

import json
import logging
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import close_session, constants, snapshot_download

from p2p.errors import P2PError
from p2p.shards.files import MIB
from p2p.shards.locate import locate
from tests.shards.weights import (
    contents,
    flip_last_byte,
    read_folder,
    read_stage,
    save_model,
    tensors_for,
)
from tests.support.checkpoints import build_prime_shards

HEADERS_AND_SAMPLES = 50_000
SHARD = [sys.executable, "-m", "p2p", "shard"]


@pytest.fixture
def commit(hub, llama):
    return hub.publish("me/llama", llama)


@pytest.fixture
def large(hub):
    """Layers of 3 MiB, so that a copy can be stopped half-way."""
    model = save_model("large", tensors_for(shape=(512, 512)))
    hub.publish("me/large", model)
    return model


def stage(model, rank=1, split=(2, 4)):
    return read_stage(locate(str(model), rank, len(split)).prepare(split))


def size_of(tensors):
    return sum(len(tensor["data"]) for tensor in tensors.values())


@contextmanager
def killed_when_stalled(hub, at, *flags):
    hub.stall_at = at
    with subprocess.Popen([*SHARD, *flags]) as process:
        try:
            assert hub.stalled.wait(60)
            yield
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    hub.stall_at = None


def test_a_dry_run_and_locating_download_no_weights(hub, commit, llama, shard):
    assert f"me/llama at {commit[:12]}" in shard("me/llama", "--num-shards", 2, "--dry-run")
    source = locate("me/llama", 0, 2)
    assert (source.revision, source.fingerprint) == (commit, locate(str(llama), 0, 2).fingerprint)
    assert hub.bytes_served < HEADERS_AND_SAMPLES


def test_only_downloads_just_that_shards_tensors(hub, commit, llama, shard):
    shard("me/llama", "--layers", "2,1,3", "--only", 1)
    held = read_folder("shards/shard_1")
    assert held == stage(llama, 1, (2, 1, 3))
    assert hub.bytes_served < size_of(held) + HEADERS_AND_SAMPLES
    assert locate("shards", 1, 3).revision == commit


def test_a_stage_downloads_its_layers_once_and_then_starts_offline(hub, commit, llama, monkeypatch):
    expected = stage(llama)
    with ThreadPoolExecutor(3) as together:
        assert list(together.map(stage, ["me/llama"] * 3)) == [expected] * 3
    assert hub.bytes_served < size_of(expected) + 3 * HEADERS_AND_SAMPLES

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert stage("me/llama") == expected
    assert (locate("me/llama", 1, 2).prepare((2, 4)).folder / "tokenizer.json").is_file()
    with pytest.raises(P2PError, match="not in the cache"):
        stage("me/llama", rank=0)


def test_a_damaged_download_is_fetched_again(commit, llama, cache):
    stage("me/llama")
    flip_last_byte(next(cache.rglob("stage-*.safetensors")))
    assert stage("me/llama") == stage(llama)


def test_a_model_that_is_cached_whole_is_used_in_place_with_the_hub_down(hub, commit, llama, cache):
    snapshot = snapshot_download("me/llama", cache_dir=cache)
    hub.shutdown()
    hub.server_close()
    close_session()
    weights = locate("me/llama", 1, 2).prepare((2, 4))
    assert weights.folder == Path(snapshot)
    assert read_stage(weights) == stage(llama)


def test_a_cache_without_the_readme_serves_offline(hub, llama, cache, monkeypatch):
    (llama / "README.md").write_text("A model.")
    hub.publish("me/llama", llama)
    snapshot_download("me/llama", cache_dir=cache, ignore_patterns="*.md")
    locate("me/llama", 1, 2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert stage("me/llama") == stage(llama)


def test_a_single_stage_fills_the_ordinary_cache_in_the_folder_given(hub, commit, llama, cache):
    weights = locate("me/llama", 0, 1, cache_dir=Path("elsewhere")).prepare((6,))
    assert weights.folder == Path("elsewhere/models--me--llama/snapshots", commit).absolute()
    assert contents(weights.folder) == contents(llama)
    assert not cache.exists()


def test_offline_the_only_snapshot_is_used_unless_it_may_be_another_revision(
    hub, commit, llama, built, cache, monkeypatch
):
    other = hub.publish("me/llama", built("qwen3"), branch="next")
    snapshot = snapshot_download("me/llama", revision=commit, cache_dir=cache)
    snapshot_download("me/llama", revision="next", cache_dir=cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(P2PError, match=f"holds {', '.join(sorted([commit, other]))}: give --rev"):
        stage("me/llama")
    shutil.move(snapshot, "aside")
    with pytest.raises(P2PError, match=f"holds {other}: give --revision"):
        stage("me/llama")
    shutil.move("aside", snapshot)
    shutil.rmtree(Path(snapshot).with_name(other))
    assert stage("me/llama") == stage(llama)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("answered", range(6))
def test_a_hub_that_refuses_one_download_is_waited_for(status, answered, hub, commit, llama, waits):
    hub.refusals["resolve"] = [200] * answered + [status]
    assert stage("me/llama") == stage(llama)
    assert not hub.refusals["resolve"]
    assert all(wait >= 7 for wait in waits)


def test_a_rate_limit_that_never_ends_is_named(hub, commit, shard, waits):
    hub.refusals["resolve"] = [200] * 3 + [429] * 100
    assert "HTTP 429" in shard("me/llama", "--num-shards", 2, status=1)
    assert waits == [7] * 4


def test_a_file_is_resolved_once_and_again_when_its_address_expires(hub, commit, llama):
    source = locate("me/llama", 1, 2)
    assert hub.resolved["model.safetensors"] == 1
    hub.signature += 1
    assert read_stage(source.prepare((2, 4))) == stage(llama)
    assert hub.resolved["model.safetensors"] == 2
    assert not hub.storage_saw_token


def test_revision_picks_the_weights(hub, commit, built, shard):
    other = hub.publish("me/llama", built("qwen3"), branch="next")
    shard("me/llama", "--revision", "next", "--layers", "2,4")
    assert locate("shards", 1, 2).revision == other != commit
    assert stage("shards") == stage(built("qwen3"))
    assert "no such revision" in shard("me/llama", "--revision", "x", "--layers", "2,4", status=1)


def test_broken_connections_are_picked_up_where_they_broke(hub, large):
    hub.break_after = MIB + 1
    assert stage("me/large", 1, (1, 3)) == stage(large, 1, (1, 3))


def test_a_server_that_ignores_ranges_is_refused(hub, commit):
    hub.honours_ranges = False
    with pytest.raises(P2PError, match="hf download me/llama"):
        locate("me/llama", 0, 2)


@pytest.mark.parametrize(("access", "reason"), [("private", "no repo that"), ("gated", "is gated")])
def test_a_closed_repo_needs_the_token(access, reason, hub, llama, shard, monkeypatch):
    hub.publish("me/closed", llama, **{access: True})
    monkeypatch.delenv("HF_TOKEN")
    refusal = shard("me/closed", "--num-shards", 2, status=1)
    assert reason in refusal
    assert "HF_TOKEN" in refusal
    Path(".env").write_text(f"\ufeffHF_TOKEN={hub.token}\r\n")
    shard("me/closed", "--layers", "2,4")
    assert stage("shards") == stage(llama)


def test_uploaded_shards_come_back_the_same_and_the_token_goes_nowhere(
    hub, commit, llama, shard, caplog, capsys, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    flags = ("--layers", "2,4", "--remote-dir", "me/cut", "--private")
    said = shard("me/llama", *flags, warned=True)
    for rank in range(2):
        repo = f"me/cut-{rank}.2"
        assert hub.repos[repo].private
        uploaded = {path: hub.read(repo, path) for path in hub.repos[repo].files}
        assert uploaded == contents(f"shards/shard_{rank}")
        source = locate(repo, rank, 2)
        assert (source.kind, source.index, source.revision) == ("shard", rank, commit)
        assert stage(repo, rank) == stage(llama, rank)
    assert hub.token not in said + caplog.text + "".join(capsys.readouterr())
    assert not any(hub.token.encode() in data for data in contents(".").values())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert stage("me/cut-1.2") == stage(llama)


def test_prime_vllm_shards_run_from_a_repo_each_or_from_one_repo(hub, llama, monkeypatch):
    build_prime_shards(llama, "prime", (2, 4), labelled=False)
    hub.publish("me/prime-1.2", "prime/shard_1")
    hub.publish("me/prime", "prime")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for model in ("me/prime-1.2", "me/prime"):
            source = locate(model, 1, 2)
            source = source.as_shard or source
            assert (source.kind, source.index, source.revision) == ("renumbered", 1, None)
            assert stage(model) == stage(llama)


@pytest.mark.parametrize("tail_lost", [False, True], ids=["kill", "power-cut"])
def test_a_killed_run_is_refused_by_a_stage_and_resumes_inside_a_file(tail_lost, hub, large, shard):
    flags = ("--layers", "1,3", "--only", "1")
    journal = Path("shards/shard_1/p2p_shard.unfinished.json")
    with killed_when_stalled(hub, 7 * MIB, "--model", "me/large", *flags):
        deadline = time.monotonic() + 60
        while sum(f["size"] for f in json.loads(journal.read_text())["files"].values()) < 6 * MIB:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    with pytest.raises(P2PError, match="shard_1 is an unfinished shard"):
        locate("shards", 1, 2)
    if tail_lost:
        path = next(journal.parent.glob("*.safetensors"))
        path.write_bytes(path.read_bytes()[:MIB].ljust(path.stat().st_size, b"\0"))

    hub.bytes_served = 0
    shard("me/large", *flags)
    assert (hub.bytes_served < 4.1 * MIB) != tail_lost
    shard("me/large", *flags, "--local-dir", "undisturbed")
    assert contents("shards") == contents("undisturbed")
    assert stage("shards", 1, (1, 3)) == stage(large, 1, (1, 3))


def test_a_killed_upload_sends_only_what_the_hub_lacks(hub, shard):
    model = save_model("model", tensors_for(shape=(64, 64)), files=3)
    flags = ("--num-shards", "1", "--remote-dir", "me/cut")
    with killed_when_stalled(hub, 1, "--model", str(model), *flags):
        deadline = time.monotonic() + 60
        while not any(hub.folder.iterdir()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    with pytest.raises(P2PError, match="upload was interrupted"):
        locate("me/cut-0.1", 0, 1)
    shard(model, *flags)
    assert hub.bytes_received == sum(p.stat().st_size for p in Path().glob("shards/*/stage-*"))
    assert stage("me/cut-0.1", 0, (4,)) == read_folder(model)
