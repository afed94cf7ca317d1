import json
import math
import os
import pty
import signal
import subprocess
import sys
import textwrap
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p.data.prompts import requests_from_texts
from p2p.data.results import disk, ordered_store
from p2p.data.results.writer import Completion
from p2p.errors import P2PError
from tests.data.results.writers import ORIGIN, ResultWriter
from tests.support.serving import eventually

REQUESTS = requests_from_texts(list("abcde"))
PRELUDE = """
import os, signal, sys
from pathlib import Path
from p2p.data.prompts import requests_from_texts
from p2p.data.results.writer import Completion, print_requests
from tests.data.results.writers import ResultWriter
from p2p.errors import P2PError
requests = requests_from_texts(list("abcde"))
def finish(writer, *positions, text="x"):
    for position in positions:
        writer.finish(position, [Completion(0, text, "stop", [1])], prompt_tokens=1)
try:
{}
except P2PError as error:
    sys.exit(str(error))
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def finish(writer, *positions):
    for position in positions:
        writer.finish(position, [Completion(0, "x", "stop", [1])], prompt_tokens=1)


def records(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def ids(path):
    return [record["id"] for record in records(path)]


def names(path):
    return sorted(each.name for each in path.parent.iterdir() if each.suffix != ".origin")


def run(body, *args, **options):
    """Runs `body` in a process of its own, which reports a P2PError as the command does."""
    script = PRELUDE.format(textwrap.indent(textwrap.dedent(body), "    "))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.run(command, cwd=Path(__file__).parents[3], timeout=60, **options)


def test_each_completion_and_each_failure_is_one_record(read, out):
    messages = [{"role": "user", "content": "b"}]
    requests = read([{"id": "q", "prompt": "a", "answer": 4}, {"messages": messages}])
    first = Completion(0, "日本\u2028\x85", "stop", [5, 6], [{"logprob": -math.inf}])
    with ResultWriter(requests, out) as writer:
        writer.fail(1, "too long")
        completions = [Completion(1, "z", "length", [7]), first]
        scores = {"prompt_logprobs": [None, math.nan], "prompt_token_id_logprobs": [[-0.5]]}
        writer.finish(0, completions, prompt_tokens=3, **scores)
    one, two, failed = records(out)
    assert one == {
        "id": "q",
        "index": 0,
        "prompt": "a",
        "completion": "日本\u2028\x85",
        "finish_reason": "stop",
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "token_ids": [5, 6],
        "logprobs": [{"logprob": -9999.0}],
        "prompt_logprobs": [None, None],
        "prompt_token_id_logprobs": [[-0.5]],
        "extra": {"answer": 4},
        "origin": ORIGIN.id,
        "n": 2,
        "version": 1,
    }
    assert (two["index"], two["completion"], "logprobs" in two) == (1, "z", False)
    expected = {"id": 1, "messages": messages, "finish_reason": "error", "error": "too long"}
    assert failed | expected == failed
    assert "日本" in out.read_text()
    assert out.read_text().count('"version": 1}\n') == 3
    assert names(out) == ["out.jsonl"]


@given(st.permutations(range(5)), st.integers(1, 5))
def test_results_are_on_disk_at_once_and_in_order_after_ctrl_c(tmp_path_factory, order, count):
    out = tmp_path_factory.mktemp("results") / "out.jsonl"
    with pytest.raises(KeyboardInterrupt), ResultWriter(REQUESTS, out) as writer:
        for done in range(1, count + 1):
            finish(writer, order[done - 1])
            assert ids(out) == list(range(min(order[done:], default=5)))
            assert {*ids(out), *ids(Path(f"{out}.pending"))} == set(order[:done])
        raise KeyboardInterrupt
    assert ids(out) == sorted(order[:count])
    assert names(out) == ["out.jsonl"]


def test_sigkill_loses_nothing_and_neither_does_the_next_run(out):
    body = """
        with ResultWriter(requests, Path(sys.argv[1])) as writer:
            finish(writer, 4, 0, 2)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run(body, out).returncode == -signal.SIGKILL
    with ResultWriter(REQUESTS, out):
        pass
    assert (ids(out), ids(Path(f"{out}.pending"))) == ([0], [4, 2])
    with ResultWriter(REQUESTS, out) as writer:
        finish(writer, 1)
    assert {name: ids(out.parent / name) for name in names(out)} == {
        "out.jsonl": [1],
        "out.jsonl.1": [0],
        "out.jsonl.1.pending": [4, 2],
    }
    assert Path(f"{out}.1.origin").exists()


def test_an_earlier_file_is_untouched_until_a_result_and_then_kept(out, caplog):
    out.write_text('{"id": "old"}\n')
    out.chmod(0o600)
    with pytest.raises(MemoryError), ResultWriter(REQUESTS, out):
        raise MemoryError
    assert (names(out), ids(out)) == (["out.jsonl"], ["old"])
    for position in (0, 1):
        with ResultWriter(REQUESTS, out) as writer:
            finish(writer, position)
    assert [ids(out.parent / name) for name in names(out)] == [[1], ["old"], [0]]
    assert out.stat().st_mode & 0o777 == 0o600
    assert f"kept as {out}.1" in caplog.text


def test_an_output_that_is_a_link_stays_one(out):
    link = out.with_name("link")
    link.symlink_to(out)
    with ResultWriter(REQUESTS, link) as writer:
        finish(writer, 0)
    assert link.is_symlink()
    assert ids(out) == [0]


@pytest.mark.parametrize("name", ["in.pending", "soft", "hard", "in"])
def test_no_name_of_the_input_can_be_the_output(tmp_path, name):
    source = tmp_path / "in.pending"
    source.write_text("a\n")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    with pytest.raises(P2PError, match="is the prompt file"):
        ResultWriter(REQUESTS, tmp_path / name, inputs=[source])
    assert source.read_text() == "a\n"


@pytest.mark.parametrize(
    ("source", "output", "is_read"),
    [
        ("rows", "rows/out.jsonl", True),
        ("rows", "rows.jsonl", False),
        ("*.jsonl", "out.jsonl", True),
        ("*.jsonl", "rows/out.jsonl", False),
        ("**/*.jsonl", "rows/out.jsonl", True),
        ("r[a-z]?s", "rows/out.jsonl", True),
        ("part-*.jsonl", "out.jsonl", False),
    ],
)
def test_results_do_not_go_where_a_resume_would_read_them(tmp_path, source, output, is_read):
    (tmp_path / "rows").mkdir()
    with (
        pytest.raises(P2PError, match="would be read as input") if is_read else nullcontext(),
        ResultWriter(REQUESTS, tmp_path / output, inputs=[tmp_path / source]) as writer,
    ):
        finish(writer, 0)
    assert (tmp_path / output).exists() != is_read


def test_a_redirection_cannot_make_the_input_the_output(out):
    out.write_text("a\n")
    with out.open() as source, out.open("a") as sink:
        piped_in = run("ResultWriter([], Path(sys.argv[1]), inputs=['-'])", out, stdin=source)
        piped_out = run("ResultWriter([], None, inputs=sys.argv[1:])", out, stdout=sink)
    assert b"is the prompt file" in piped_in.stderr
    assert b"standard output is the prompt file" in piped_out.stderr


@pytest.mark.parametrize(("name", "cause"), [("/proc/no/out", "No such"), ("", "directory")])
def test_an_output_that_cannot_be_written_is_refused_at_once(tmp_path, name, cause):
    with pytest.raises(P2PError, match=cause):
        ResultWriter(REQUESTS, tmp_path / name)


def test_two_runs_cannot_share_an_output(out):
    with ResultWriter(REQUESTS, out), pytest.raises(P2PError, match="another run"):
        ResultWriter(REQUESTS, out)


def test_results_reach_the_disk_while_the_run_goes_on(out, monkeypatch):
    synced = set()
    monkeypatch.setattr(disk, "SYNC_EVERY_S", 0.01)
    monkeypatch.setattr(disk.Appender, "sync", lambda self: synced.add(self.path.name))
    with ResultWriter(REQUESTS, out) as writer:
        finish(writer, 0, 2)
        eventually(lambda: synced == {"out.jsonl", "out.jsonl.pending"})


def test_the_journal_is_emptied_only_when_nothing_in_it_waits(out, monkeypatch):
    monkeypatch.setattr(ordered_store, "_JOURNAL_BYTES", 1)
    with ResultWriter(REQUESTS, out) as writer:
        finish(writer, 1, 3, 0)
        assert ids(Path(f"{out}.pending")) == [1, 3]
        finish(writer, 2)
        assert (ids(out), ids(Path(f"{out}.pending"))) == ([0, 1, 2, 3], [])


def test_a_second_result_for_one_request_is_a_bug(out):
    with ResultWriter(REQUESTS, out) as writer, pytest.raises(ValueError, match="already"):
        finish(writer, 1, 1)


def test_a_file_that_cannot_grow_keeps_whole_lines_and_the_pending_results(out):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (450, 450))
        with ResultWriter(requests, Path(sys.argv[1])) as writer:
            finish(writer, 4, 0, 1, 2)
    """
    [message] = run(body, out).stderr.decode().splitlines()
    assert message.startswith(f"cannot write {out}: File too large. Free some space")
    assert (ids(out), ids(Path(f"{out}.pending"))) == ([0, 1], [4])


def test_a_full_device_is_a_clear_error():
    with (
        pytest.raises(P2PError, match="No space left"),
        ResultWriter(REQUESTS, Path("/dev/full")) as writer,
    ):
        finish(writer, 1, 0)


@pytest.mark.parametrize("path", ["None", "Path('-')", "Path('/dev/stdout')", "Path('/dev/fd/1')"])
def test_piped_results_are_utf8_json_lines_in_order(out, path):
    body = f"with ResultWriter(requests, {path}) as writer: finish(writer, 3, 1, 0, text='\\xe9')"
    with out.open("w") as sink:
        run(body, stdout=sink, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert [(r["id"], r["completion"]) for r in records(out)] == [(0, "é"), (1, "é"), (3, "é")]
    assert names(out) == ["out.jsonl"]


def test_printed_requests_are_utf8_in_any_locale():
    body = r"print_requests(requests_from_texts(['\xe9']))"
    done = run(body, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.stdout == '{"id": 0, "prompt": "é"}\n'.encode()


def test_a_closed_pipe_gives_one_line_and_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = run("with ResultWriter(requests, None) as w: finish(w, 2, 0, 1)", stdout=writer)
    os.close(writer)
    assert done.stderr == b"standard output was closed before the last line.\n"


def test_a_terminal_gets_readable_text_clear_of_the_bar_and_no_control_sequence():
    body = r"""
        from tqdm import tqdm
        with tqdm(total=2, bar_format="BAR", ncols=20, nrows=9):
            with ResultWriter(requests, None) as writer:
                finish(writer, 0, text="one\n\x1b[2J\x9b\r\x07two")
                writer.fail(1, "too long")
    """
    screen, terminal = pty.openpty()
    run(body, stdout=terminal, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    visible = [line.split("\r")[-1] for line in shown.decode().split("\r\n")]
    assert visible == [
        *("[0] a", "one", r"\u001b[2J\u009b\u000d\u0007two", "(stop; tokens: 1)", ""),
        *("[1] b", "(error: too long)", ""),
        *("BAR", ""),
    ]
