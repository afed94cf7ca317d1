"""The same command after any kill finishes the job, with each id exactly once."""

import errno
import fcntl
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from p2p import locks
from p2p.batch.worker import stop
from p2p.data.results import parquet_store
from tests.batch.worker.rig import STAND_IN, numbered


def test_after_sigkill_only_unfinished_rows_are_redone(either):
    ids, server = either.write(numbered(100)), either.server
    server.behaviour.hang_after = 60
    first = either.spawn("--max-connections", 8)
    first.wait_until(lambda: len(server.seen) == 68)
    assert "another worker (process" in either.batch(code=1)
    assert either.progress().state != "crashed"
    first.stop()

    kept = {result.index for result in either.results()}
    assert len(kept) == 60
    layout = either.layout()
    with (layout.results if either.format == "jsonl" else layout.journal(99)).open("ab") as file:
        file.write(b'{"id":"batch_req_99","custom_id":"row-99","respo')
    server.behaviour.hang_after, server.seen = -1, []
    either.batch()
    assert either.ids() == ids
    assert sorted(server.prompts) == sorted(f"prompt {n}" for n in set(range(100)) - kept)
    assert either.metadata()["tokens"]["completion"] == 300

    server.stop()
    either.batch()
    assert either.ids() == ids


def test_a_kill_between_any_two_changes_to_the_folder_loses_nothing(either, monkeypatch):
    """A copy of the folder before each rename and removal is what a kill there would leave."""
    monkeypatch.setattr(parquet_store, "FULL_ROWS", 4)
    ids = either.write([f"[flaky {n % 2}] {n}" for n in range(10)])
    copies = []

    def copying(change):
        def changed(path, *others, **options):
            if not str(path).endswith((".tmp", "lock", "owner")) and Path(path).exists():
                copy = either.folder / f"copy-{len(copies)}"
                copies.append(shutil.copytree(either.out, copy))
            return change(path, *others, **options)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying(Path.replace))
        patch.setattr(Path, "unlink", copying(Path.unlink))
        patch.setattr("p2p.batch.worker.part.Part.checkpoint", lambda _: None)
        either.batch("--max-retries", 0, "--max-connections", 1)
        assert either.progress().failed == 5
        either.batch("--retry-failed")

    assert len(copies) >= (2 if either.format == "jsonl" else 5)
    for either.out in copies:
        succeeded = {f"[flaky {r.index % 2}] {r.index}" for r in either.results() if r.response}
        if list(either.out.glob("*.parquet")):
            assert len(either.ids()) == len(set(either.ids()))
        either.server.seen = []
        either.batch("--retry-failed")
        assert either.ids() == ids and either.progress().succeeded == 10
        assert len(either.server.seen) == 10 - len(succeeded)
        assert succeeded.isdisjoint(either.server.prompts)


def test_failed_rows_are_tried_again_only_when_asked(either):
    ids = either.write(["[flaky 1] a", "[status 400]", "b"])
    for flags, failed in ([["--max-retries", 0], 2], [[], 2], [["--retry-failed"], 1]):
        either.batch(*flags)
        assert (either.ids(), either.progress().failed) == (ids, failed)
    assert either.server.prompts.count("b") == 1


def test_a_full_disk_leaves_whole_results(either):
    ids = either.write(numbered(200))
    full = either.spawn(prefix=["prlimit", "--fsize=20000"])
    assert "Free some space" in full.fails()
    kept = len(either.results())
    assert 0 < kept < 200 and either.progress().state == "crashed"

    either.server.stop()
    with type(either.server)() as either.server:
        either.batch()
    assert either.ids() == ids and len(either.server.seen) == 200 - kept


def test_a_results_file_is_mended_or_its_bad_line_named(rig):
    ids = rig.write(numbered(5))
    rig.batch()
    path = rig.layout().results
    a, b, _, d, e = path.read_bytes().splitlines()
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([a, b, b"", b"\0" * 99 + b"}", a, d, e]))
    rig.server.seen = []
    rig.batch()
    assert len(rig.server.seen) == 1
    lines = path.read_text("utf-8-sig").splitlines()
    assert sorted(json.loads(line)["custom_id"] for line in lines) == ids

    path.write_bytes(edited := b"\n".join([a, b"my own notes", b, b""]))
    assert "results.jsonl line 2: not a result" in rig.batch(code=1)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_open_requests_end_and_sends_no_more(either, monkeypatch, number):
    monkeypatch.setitem(stop.GRACE_S, number, 0.7)
    either.write(["quick", "[hang]", "[sleep 0.3]", *numbered(5)])
    either.when(lambda: len(either.server.seen) == 3, number)
    either.batch("--max-connections", 2, code=128 + number)
    assert either.ids() == ["row-0", "row-2"] and len(either.server.seen) == 3
    assert (either.progress().state, either.progress().failed) == ("stopped", 0)


def test_what_decides_the_requests_may_not_change(rig):
    rig.write(numbered(4))
    Path("udf.py").write_text("def same(row):\n    return row\n")
    rig.batch()
    before = rig.layout().results.read_bytes()
    for flags, named in (
        (["--model", "other"], "the model"),
        (["--temperature", 1], "the request values"),
        (["--udf", "udf.py:same"], "the user function"),
        (["--num-samples", 2], "the sample"),
        (["--rank", 0, "--num-workers", 2], "add --num-workers 1"),
        (["--output-format", "parquet"], "the output format (from jsonl to parquet)"),
        (["--replicate"], "--replicate"),
    ):
        assert named in rig.batch(*flags, code=1)
    other = ["--server-command", "touch started --port $SERVER_PORT"]
    assert "the server's command" in rig.batch(*other, code=1) and not Path("started").exists()
    rig.batch("--max-connections", 1, "--max-retries", 9)
    assert "the prompt" in rig.batch("--api-type", "chat-completion", code=1)
    assert rig.layout().results.read_bytes() == before and rig.progress().state == "done"

    rig.layout().manifest.write_text('{"version": 4}')
    assert "newer p2p-vllm" in rig.batch(code=1)


def test_other_weights_behind_the_same_path_are_refused_before_a_server_starts(rig, model):
    rig.write(["quick", "[hang]"])
    weights = Path(shutil.copytree(model("llama"), "weights"))
    flags = ["--server-command", STAND_IN, "--model", weights]
    rig.when(lambda: rig.layout().results.exists(), signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stop.GRACE_S, signal.SIGTERM, 0)
        rig.batch(*flags, code=128 + signal.SIGTERM)
    shutil.copy(model("qwen2") / "model.safetensors", weights)
    assert "the model's weights changed" in rig.batch(*flags, code=1)
    assert "waiting" not in rig.log and rig.ids() == ["row-0"]


def test_another_model_behind_the_url_of_our_own_server_adds_no_result(either):
    def answer(fingerprint):
        return "[body]" + json.dumps({"choices": [{}], "system_fingerprint": fingerprint})

    either.write(map(answer, ["p2p-one", "fp_theirs", "fp_changes", "p2p-two"]))
    for _ in range(2):
        said = either.batch("--max-connections", 1, code=1)
        assert "the server's model or settings changed" in said
        assert either.ids() == ["row-0", "row-1", "row-2"]


def test_no_input_and_no_other_results_are_written_over(rig):
    rig.out.mkdir()
    rig.input = rig.out / "results.jsonl"
    rig.write(numbered(2))
    assert "is the input" in rig.batch(code=1)
    assert "is the input" in rig.batch("--output-dir", rig.input, code=1)
    assert "holds the input" in rig.batch("--output-format", "parquet", code=1)
    assert "inside the input" in rig.batch("-i", rig.folder, code=1)
    assert "inside the input" in rig.batch("-i", rig.folder / "*/*.jsonl", code=1)
    rig.input = Path(shutil.copy(rig.input, "in.jsonl"))
    assert "results.jsonl is not from this job" in rig.batch(code=1)
    (rig.out / "mine.parquet").touch()
    assert "mine.parquet is not from" in rig.batch("--output-format", "parquet", code=1)
    assert sorted(os.listdir(rig.out)) == ["mine.parquet", "results.jsonl"]  # noqa: PTH208


def test_without_flock_only_a_living_worker_keeps_another_out(rig, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(locks, "BEAT_S", 0.03)
    ids, owner = rig.write(numbered(2)), rig.layout().own("lock.owner")
    with locks.Lock(rig.layout().own("lock")):
        assert "another worker" in rig.batch(code=1)
        signature = owner.read_text()
    owner.write_text(signature)
    rig.batch()
    assert rig.ids() == ids
