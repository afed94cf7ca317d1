"""The same command after any kill finishes the job, with each id exactly once."""

import errno
import fcntl
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from p2p.batch.worker import claim, parquet_store, stop
from p2p.batch.worker.claim import Claim, Taken
from p2p.cli.main import main
from tests.batch.worker.rig import numbered
from tests.support.serving import eventually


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

    either.batch("--server-command", "touch started $SERVER_PORT")
    assert not Path("started").exists() and either.ids() == ids


def test_a_kill_between_any_two_changes_to_the_folder_loses_nothing(either, monkeypatch):
    """A copy of the folder before each rename and removal is what a kill there would leave."""
    monkeypatch.setattr(parquet_store, "FULL_ROWS", 4)
    ids = either.write([f"[flaky {n % 2}] {n}" for n in range(10)])
    copies = []

    def copying(change):
        def changed(path, *others, **options):
            if not str(path).endswith((".tmp", "owner")) and Path(path).exists():
                copies.append(shutil.copytree(either.out, either.folder / f"copy-{len(copies)}"))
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
    own = [word for word in rig.words("--revision", "v2") if "base-url" not in word]
    own.remove(rig.server.base_url)
    assert main(own) == 1
    rig.batch("--max-connections", 1, "--max-retries", 9)
    assert "revision (from the default to v2)" in rig.log
    rig.write(numbered(5))
    assert "the input changed" in rig.batch(code=1)
    assert rig.layout().results.read_bytes() == before and rig.progress().state == "done"

    rig.layout().manifest.write_text('{"version": 2}')
    assert "newer p2p-vllm" in rig.batch(code=1)


def test_no_input_and_no_other_results_are_written_over(rig):
    rig.out.mkdir()
    rig.input = rig.out / "results.jsonl"
    rig.write(numbered(2))
    assert "is the input" in rig.batch(code=1)
    assert "is the input" in rig.batch("--output-dir", rig.input, code=1)
    assert "holds the input" in rig.batch("--output-format", "parquet", code=1)
    assert "inside the input" in rig.batch("-i", rig.folder, code=1)
    rig.input = Path(shutil.copy(rig.input, "in.jsonl"))
    assert "results.jsonl is not from this job" in rig.batch(code=1)
    (rig.out / "mine.parquet").touch()
    assert "mine.parquet is not from" in rig.batch("--output-format", "parquet", code=1)
    assert sorted(os.listdir(rig.out)) == ["mine.parquet", "results.jsonl"]  # noqa: PTH208


def test_without_flock_only_a_living_worker_keeps_another_out(rig, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(claim, "BEAT_S", 0.03)
    ids, owner = rig.write(numbered(2)), rig.layout().own("owner")
    with Claim(rig.layout(), stop.Stop()):
        assert "another worker" in rig.batch(code=1)
        signature = owner.read_text()
    owner.write_text(signature)
    rig.batch()
    assert rig.ids() == ids

    with Claim(rig.layout(), stop.Stop()) as frozen, pytest.raises(Taken):
        eventually(lambda: owner.write_text(signature) and frozen.check())
    assert owner.read_text() == signature
